"""Heat maps, images, number grids and trees represent their tensor's values correctly."""

import re
import time

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorlog_nb as tl
from tensorlog_nb.render.colormap import BLANK, LEVELS, NAN
from tensorlog_nb.render.components import render_distinct_names, render_name
from tensorlog_nb.render.display import render_elements
from tensorlog_nb.render.elements import Collapsible, Facets, Grid, HeatMap, Span, Table
from tensorlog_nb.render.text.writer import to_text

from ..tools import get_html_text

CLIP_MEAN, CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
TOKENS = ["the", "<b>&\"'#%", "猫が", "sat"]


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def find_elements(result, kind):
    elements = []
    for element in render_elements(result):
        elements += (
            [panel for _, panel in element.panels] if isinstance(element, Facets) else [element]
        )
    return [element for element in elements if isinstance(element, kind)]


def get_heat_map(array):
    (heat_map,) = find_elements(tl.tensor(array), HeatMap)
    return heat_map


def get_cell_texts(result):
    return [
        cell.text for grid in find_elements(result, Grid) for _, row in grid.rows for cell in row
    ]


def get_text_glyphs(array):
    return "".join(re.findall(r"(?m)^ *\d+ (\S+)$", str(tl.tensor(array))))


def test_outlier_does_not_change_dominant_sign():
    values = np.full((512, 768), -1.0)
    values[::4, ::4], values[0, 0] = 1e-6, 200
    heat_map = get_heat_map(values)
    assert heat_map.shades[0, 0] == LEVELS and heat_map.rings[0, 0]
    assert heat_map.shades.ravel()[1:].max() < -LEVELS // 2
    assert re.fullmatch("█=+", get_text_glyphs(values))


def test_outlier_channel_does_not_compress_color_scale():
    values = make_noise(512, 768)
    values[:, 300] *= 100
    heat_map = get_heat_map(values)
    channel, other_columns = heat_map.shades[:, 75], np.delete(heat_map.shades, 75, 1)
    assert 0.45 < (other_columns > 0).mean() < 0.55 and len(np.unique(other_columns)) > 20
    assert np.median(np.abs(channel)) > np.abs(other_columns).max()
    assert 0.4 < np.isin(list(get_text_glyphs(values)), list("░▒▓█")).mean() < 0.6


def test_zero_column_is_drawn_and_reported():
    values = make_noise(2048, 2048)
    values[:, 1001] = 0
    heat_map = get_heat_map(values)
    assert np.flatnonzero(~heat_map.shades.any(0)).tolist() == [100]
    assert heat_map.probe(3, 100).startswith("[30, 1001] = 0,")
    assert "all zero: axis 1 at 1001" in get_html_text(tl.tensor(values))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
@pytest.mark.parametrize("causal", [False, True])
def test_isolated_mask_value_is_circled(dtype, causal):
    mask = np.tri(1024, k=0 if causal else 1024, dtype=dtype)
    mask[800, 200] = 0
    heat_map = get_heat_map(mask)
    assert np.argwhere(heat_map.rings).tolist() == [[160, 40]]
    assert 0 < heat_map.shades[160, 40] < heat_map.shades[160, 41] - 8
    assert "at [800, 200]" in get_html_text(tl.tensor(mask))


def test_isolated_nan_gets_marker_and_masked_nan_is_reported():
    values = make_noise(5000, 8)
    values[3333, 2] = np.nan
    assert "stroke-width=&#39;10&#39;" in tl.tensor(values)._repr_html_()
    assert "1 NaN under the mask" in get_html_text(tl.tensor(np.ma.masked_invalid(values)))
    with_missing = tl.load(tl.sample())[:3].with_column("x", [1.5, None, 2.0])["x"]
    assert "1 masked" in get_html_text(with_missing) and "NaN" not in get_html_text(with_missing)


def test_panels_are_never_merged():
    assert get_cell_texts(tl.tensor(np.arange(52).reshape(13, 2, 2))) == list(map(str, range(52)))
    kernels = tl.tensor(make_noise(64, 3, 7, 7))
    assert (get_heat_map(kernels).shades < BLANK).sum() == 64 * 49
    assert (get_heat_map(kernels.show(kind="heatmap")).shades < BLANK).sum() == kernels.size


def test_omitted_panels_are_listed_and_contain_no_nan():
    values = make_noise(256, 256, 3, 3)
    values[200, 250, 1, 1] = np.nan
    with_infs = np.where(values > 3, np.inf, values)
    assert NAN in get_heat_map(with_infs).shades
    heat_map = get_heat_map(values)
    assert heat_map.probe(*np.argwhere(heat_map.shades == NAN)[0]) == "[200, 250, 1, 1] = NaN"
    omitted_count = 256 * 256 - (heat_map.shades < BLANK).sum() // 9 - 1
    assert re.search(
        rf"{omitted_count:,} of 65,536 panels are omitted, none with NaN or inf: rows \d+ to",
        get_html_text(tl.tensor(values)),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_close_numbers_are_formatted_distinctly(dtype):
    assert get_cell_texts(tl.tensor(dtype([1000.1, 1000.2, 1000.3]))) == [
        "1000.1",
        "1000.2",
        "1000.3",
    ]
    assert get_cell_texts(tl.tensor(dtype([0.5, 1000.1, 1000.2]))) == ["0.5", "1000.1", "1000.2"]
    assert (
        len(set(get_cell_texts(tl.tensor(dtype(1000 + np.arange(48) / 10).reshape(2, 24))))) == 48
    )
    assert "1000.1 … 1000.3 mean 1000.2" in get_html_text(
        tl.tensor(dtype([1000.1, 1000.2, 1000.3]))
    )


def test_truncated_names_remain_distinct():
    names = [
        f"model.{side}.layers.{number}.self_attention.output.projection.dense.{last}"
        for side in ("encoder", "decoder")
        for number in range(12)
        for last in ("weight", "bias")
    ]
    assert len({span.text for span in render_distinct_names(names, 32).values()}) == len(names)
    assert render_name(names[22], 32).text == "…11…projection.dense.weight"


def test_double_width_characters_align_in_text():
    table = Table(["name", "n"], [[[Span("猫が")], ["1"]], [["cats"], ["2"]]])
    assert to_text([table], 80).splitlines()[1:] == ["猫が  1", "cats  2"]


def test_labels_and_original_axes_are_drawn():
    labels = {"query": TOKENS, "key": TOKENS}
    tensor = tl.tensor(make_noise(2, 4, 4), dims=["head", "query", "key"], labels=labels)
    assert [title.text for title in find_elements(tensor[1, :, 1:].T, Grid)[0].columns] == TOKENS
    heat_map = find_elements(tensor.show(kind="heatmap"), HeatMap)[1]
    assert list(heat_map.row_labels) == TOKENS and heat_map.probe(0, 3).startswith(
        "[1, 0, 3] (the, sat)"
    )
    assert "<b>" not in tensor.show(kind="heatmap")._repr_html_()
    assert "↓ axis 2 → axis 3" in get_html_text(tl.tensor(make_noise(3, 4, 5, 6))[1, 2])


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("form", ["bytes", "unit", "signed", "imagenet", "clip", "floats"])
def test_image_pixels_match_original_colors(form, channels_first):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    unit = pixels / np.float32(255)
    imagenet = (unit - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    forms = {"bytes": pixels, "unit": unit, "signed": 2 * unit - 1, "imagenet": imagenet}
    forms["clip"] = (unit - CLIP_MEAN) / CLIP_STD
    values = forms.get(form, pixels.astype(float))
    heat_map = get_heat_map(values.transpose(2, 0, 1) if channels_first else values)
    assert np.array_equal(heat_map.rgba_pixels[..., :3], pixels)


def test_image_batch_html_is_bounded_and_shows_nan():
    batch = np.random.default_rng(0).random((16, 3, 224, 224), np.float32)
    batch[5, 1, 101, 7] = np.nan
    images = find_elements(tl.tensor(batch), HeatMap)
    assert [int((image.shades == NAN).sum()) for image in images] == [0] * 5 + [1] + [0] * 10
    assert len(tl.tensor(batch)._repr_html_()) < 300_000


@pytest.mark.parametrize("name", ["CLIP", "ImageNet"])
def test_normalization_of_low_contrast_image_is_identified_as_a_guess(name):
    unit = np.random.default_rng(0).integers(20, 220, (2, 32, 32, 3)) / 255
    mean, std = (
        (CLIP_MEAN, CLIP_STD) if name == "CLIP" else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    )
    assert f"assume {name} normalization (a guess" in get_html_text(tl.tensor((unit - mean) / std))


@pytest.mark.parametrize(
    ("shape", "side"), [((64, 3, 224, 224), 112), ((8, 1, 224, 224), 224), ((8, 28, 28, 1), 28)]
)
def test_batch_in_unit_range_is_drawn_as_separate_images(shape, side):
    images = find_elements(tl.tensor(np.random.default_rng(0).random(shape, np.float32)), HeatMap)
    assert [image.rgba_pixels.shape for image in images] == [(side, side, 4)] * shape[0]


def test_text_of_image_batch_is_truncated_and_includes_nan_image():
    batch = np.random.default_rng(0).random((64, 3, 32, 32))
    batch[50, 0, 3, 3] = np.nan
    text = str(tl.tensor(batch))
    assert (
        re.findall(r"\[(\d+)\]", text) == [*"01234567", "50"] and "omits 55 of the images" in text
    )


def test_single_head_attention_and_mask_are_not_drawn_as_images():
    mask = np.tri(64)[None, None]
    for values in mask, mask / mask.sum(3, keepdims=True):
        assert get_heat_map(values).rgba_pixels is None


def test_non_images_are_drawn_as_heat_maps():
    attention = np.tri(64) / np.arange(1, 65)[:, None]
    named_tensor = tl.tensor(make_noise(3, 64, 64), dims=["head", "query", "key"])
    for values in (
        np.stack([attention] * 3),
        make_noise(3, 128, 768),
        make_noise(8, 1024, 3),
        named_tensor,
    ):
        assert all(
            heat_map.rgba_pixels is None for heat_map in find_elements(tl.tensor(values), HeatMap)
        )


def test_long_vector_is_line_plot_with_range():
    values = np.zeros(100_000)
    values[12_345], values[70_000], values[99_999] = 8, -2, np.nan
    heat_map = get_heat_map(values)
    assert (heat_map.curve.bottom, heat_map.curve.top) == ("-2", "8")
    assert (heat_map.curve.highs.argmax(), heat_map.curve.lows.argmin()) == (61, 350)
    assert heat_map.shades[0, -1] == NAN and heat_map.curve.means[-1] == pytest.approx(0.2)


def test_complex_values_are_magnitude_and_phase():
    assert get_cell_texts(tl.tensor([3 + 4j, -1])) == ["5", "1", "0.9273", "3.142"]


def test_show_sets_axes_and_limits():
    tensor = tl.tensor(np.arange(24.0).reshape(2, 3, 4), dims="a b c")
    assert get_cell_texts(tensor.show(rows="c", columns="a"))[:4] == ["0", "12", "1", "13"]
    clipped_shades = find_elements(tensor.show(kind="heatmap", limits=(2, 4)), HeatMap)[
        0
    ].shades.ravel()
    assert clipped_shades[:6].tolist() == [0, 0, 0, LEVELS // 2, LEVELS, LEVELS]
    per_panel = find_elements(tensor.show(kind="heatmap", limits="panel"), HeatMap)
    assert np.array_equal(per_panel[0].shades, per_panel[1].shades)
    assert len(find_elements(tensor.show(kind="line"), HeatMap)) == 6


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "heat"},
        {"rows": "z"},
        {"rows": 0, "columns": -2},
        {"limits": (1, 1)},
        {"limits": 3},
    ],
)
def test_show_rejects_invalid_options(options):
    with pytest.raises(tl.TensorLogError):
        tl.tensor(np.eye(2)).show(**options)


@pytest.mark.parametrize("shape", [(300_000,), (900, 1100), (5, 200, 300), (30, 20, 50, 40)])
def test_repeated_zoom_reaches_selected_element(shape):
    values = make_noise(*shape)
    values.flat[values.size * 5 // 7] = np.nan
    tensor = tl.tensor(values)
    while heat_maps := [
        heat_map for heat_map in find_elements(tensor, HeatMap) if NAN in heat_map.shades
    ]:
        row, column = np.argwhere(heat_maps[0].shades == NAN)[0]
        tensor = tensor.get_slice(
            heat_maps[0].region(range(row, row + 1), range(column, column + 1))
        )
    assert tensor.size <= 700 and np.isnan(tensor).sum() == 1


@given(
    arrays.arrays(
        arrays.floating_dtypes() | arrays.integer_dtypes() | arrays.boolean_dtypes(),
        arrays.array_shapes(min_dims=2, max_dims=4, max_side=4),
    ),
    st.sampled_from([(1, 1), (20, 20), (150, 1), (1, 400), (9, 1, 1)]),
    st.sampled_from([None, "numbers", "heatmap", "line", "image"]),
    st.sampled_from([None, "panel", (-1, 2)]),
    st.sampled_from([None, 0, -1]),
    st.booleans(),
)
def test_every_display_option_shows_nan(array, repeats, kind, limits, rows, masked):
    array = np.tile(array, repeats)
    if masked:
        array = np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) % 3 == 0)
    tensor = tl.tensor(array).show(kind=kind, limits=limits, rows=rows)
    assert len(tensor._repr_mimebundle_()["text/html"]) < 1_500_000
    heat_maps = find_elements(tensor, HeatMap)
    for heat_map in heat_maps:
        assert heat_map.probe(0, 0) and tensor.get_slice(heat_map.region(range(1), range(1))).size
    if heat_maps and tensor.summary().nan:
        assert any((heat_map.shades >= NAN).any() for heat_map in heat_maps)


def test_repr_does_not_read_huge_tensor():
    huge = tl.tensor(np.broadcast_to(np.float32(1), (10**6, 10**6)))
    start = time.process_time()
    assert "not read here" in repr(huge) and "not read here" in repr(tl.tensor({"w": huge}))
    assert time.process_time() - start < 5


def test_tree_collapses_groups_and_propagates_nan_to_root():
    layers = [{name: make_noise(4, 4) for name in "qkvo"} for _ in range(8)]
    layers[5]["v"][1, 1] = np.nan
    tree = tl.tensor({"model": {"layers": layers}, "step": 3, "note": "<b>"}, "run")
    assert re.match(
        r"run 33 tensors 513 values \S+ 1 NaN first in model.layers.5.v", get_html_text(tree)
    )
    (root,) = find_elements(tree, Collapsible)
    assert [fold.is_open for fold in root.children] == [index in (0, 5) for index in range(8)]
    assert (
        get_html_text(tree).count("1 NaN") == 4
        and tree._repr_html_().count('alt="histogram"') == 32
    )
    assert "<b>" not in tree._repr_html_()
    assert np.isnan(tree["model.layers"][5]["v"][1, 1])


def test_huge_tree_is_truncated_and_includes_nan_leaf():
    leaves = [np.ones(2) for _ in range(2000)]
    leaves[1777] = np.array([1, np.nan])
    assert re.search(r"1777 float64.*1 NaN.*1,500 more not shown", get_html_text(tl.tensor(leaves)))


def test_hover_of_downsampled_sparse_tensor_does_not_claim_exact_index():
    matrix = scipy.sparse.coo_array(([5.0], ([653], [127])), shape=(1000, 1000))
    hover_data = get_heat_map(matrix).get_hover_data()
    assert hover_data.is_pooled and hover_data.templates[0][0].startswith("the block at [")
