"""Displays of logs and tensors as HTML and text."""

import base64
import io
import re
import subprocess
import sys
from html import unescape
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

import tensorlog_nb as tl
from tensorlog_nb.render.colormap import NAN, POSITIVE_INF, to_rgba

from ..logs import EDGE_CASES, SAMPLES, load_without_warnings, make_log
from ..tools import get_html_text

HOSTILE_NAME = '<img src=x onerror=alert(1)>"\x1b[2J\u202e\ud800'


def decode_heat_map_colors(result):
    payloads = re.findall(r"base64,([^']+)", unescape(unquote(result._repr_html_())))
    images = (Image.open(io.BytesIO(base64.b64decode(item))).convert("RGBA") for item in payloads)
    return [tuple(pixel[:3]) for image in images for pixel in np.reshape(image, (-1, 4)).tolist()]


def list_displayables(log):
    return [log, log.contexts, log.features, *log[:2], *(log[name] for name in log.features)]


@pytest.mark.parametrize("name", SAMPLES + EDGE_CASES)
@pytest.mark.parametrize("columns", [72, 140])
def test_html_has_only_inline_content_and_text_fits_width(name, columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    log = load_without_warnings(name)
    for result in list_displayables(log):
        assert not re.search(r"<script|<style|<svg| id=", result._repr_html_())
        lines = [line for line in repr(result).splitlines() if "tests/data" not in line]
        assert all(map(str.isprintable, lines))
        assert max(map(len, lines), default=0) <= columns
        if log.problems and result is not log.features:
            assert f"byte {log.problems[0].byte_offset}" in get_html_text(result)


def test_html_is_deterministic_across_processes():
    code = "import tensorlog_nb as tl; log = tl.load(tl.sample())\n"
    code += "print([each._repr_html_() for each in (log, log[9], log['mask'])])"
    assert len({subprocess.check_output([sys.executable, "-c", code]) for _ in range(2)}) == 1


def test_overview_reports_counts_and_ranges():
    log = load_without_warnings("evict")
    for text in get_html_text(log), " ".join(repr(log).split()):
        assert "352 observations" in text and "11 contexts, 5 empty" in text
        assert "demo::multiply<unsigned long long>" in text
        assert re.search(r"use_def_density float32 \[1, 33\] 0 … 1 87 NaN", text)
    assert "-9223372036854775808 … 9223372036854775807" in get_html_text(
        load_without_warnings("all-types")
    )
    assert "2 missing" in get_html_text(load_without_warnings("missing-outcomes"))


def test_markup_and_control_characters_in_names_are_escaped():
    log = make_log(
        {HOSTILE_NAME: np.ones((2, 3)), HOSTILE_NAME + "1": [1, 2]},
        contexts=[(HOSTILE_NAME, 2), ("", 0)],
    )
    for result in list_displayables(log):
        assert "<img src=x" not in result._repr_html_() and "<img src=x" in get_html_text(result)
        assert result._repr_html_().isprintable()
        assert repr(result).replace("\n", "").isprintable()


def test_wide_log_display_is_bounded_and_includes_nan_feature():
    columns = {f"f{n}": np.full(3, float(n)) for n in range(1000)}
    columns["f777"][1] = np.nan
    log = make_log(columns)
    for result in log, log[1]:
        assert len(result._repr_html_()) < 100_000
        assert re.search(r"f777 [^N]*NaN.* more not shown, none with NaN", get_html_text(result))


def test_display_size_is_bounded_for_many_contexts():
    log = make_log({"x": np.arange(100_000)}, contexts=[(f"c{n}", 1) for n in range(100_000)])
    assert "100,000 contexts" in get_html_text(log)
    assert len(log._repr_html_() + log.contexts._repr_html_()) < 30_000


def test_sampled_histogram_is_labeled_and_range_is_exact():
    values = np.random.default_rng(0).random((300, 1000))
    values[17, 1], values[18, 2] = np.nan, 5
    assert re.search(r"… 5 1 NaN.*Histograms are sampled", get_html_text(make_log({"x": values})))
    assert "sampled" not in get_html_text(make_log({"x": values[:50]}))


def test_features_with_same_shape_share_one_grid():
    html = load_without_warnings("evict")[12]._repr_html_()
    assert (html.count("<table"), html.count("<td"), html.count(">NaN<")) == (1, 20 * 17, 1)


@pytest.mark.parametrize(
    "shape", [(300,), (100_003,), (33, 300), (1001, 999), (50, 70, 30), (3, 5, 20, 30)]
)
def test_downsampling_preserves_nan_and_inf(shape):
    array = np.random.default_rng(0).normal(size=shape)
    array.flat[-1], array.flat[array.size // 3] = np.nan, np.inf
    tensor = tl.tensor(array)
    colors = decode_heat_map_colors(tensor)
    assert colors.count(to_rgba(NAN)[:3]) == colors.count(to_rgba(POSITIVE_INF)[:3]) == 1
    glyphs = "".join(re.findall(r"(?<!\S)[-·░▒▓█~=≡NIi]{8,}(?!\S)", repr(tensor)))
    assert glyphs.count("N") == glyphs.count("I") == 1
    assert str([int(item) for item in np.unravel_index(array.size // 3, shape)]) in get_html_text(
        tensor
    )


def test_close_int64_values_remain_distinct():
    assert "1152921504606846977" in get_html_text(tl.tensor(2**60 + np.arange(100)))
    assert len(set(decode_heat_map_colors(tl.tensor(2**60 + np.arange(1000))))) > 20


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (np.empty((0, 3)), "float64 [0, 3] empty"),
        (np.float16(0.1), "float16 [] 0.1"),
        (np.full((50, 50), np.nan), "none finite 2,500 NaN"),
        (np.eye(3, dtype=bool), "3 true 6 false"),
        (np.uint64([0, 2**64 - 1]), "0 … 18446744073709551615"),
        (np.ma.array([1, 99, 3], mask=[0, 1, 0]), "1 … 3"),
        (np.array([1j, np.nan]), "1 NaN first at [1]"),
        (np.array(["a", "b"]), "a b"),
    ],
)
def test_heading_describes_edge_case_tensor(array, expected):
    assert expected in get_html_text(tl.tensor(array))


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0)),
    st.sampled_from([1, 50, 400]),
    st.booleans(),
)
def test_any_array_renders_without_warning(array, repeats, masked):
    array = np.tile(array, repeats)
    if masked:
        array = np.ma.array(array, mask=np.arange(array.size).reshape(array.shape) % 3 == 0)
    tensor = tl.tensor(array)
    assert str(tensor.dtype) in get_html_text(tensor) and str(tensor.dtype) in repr(tensor)


@pytest.mark.parametrize(
    "values",
    [
        1 + np.arange(50) * 1e-6,
        np.float32(1 + np.arange(50) * 1e-6),
        1.7e9 + np.arange(50.0),
        1_700_000_000 + np.arange(50),
        np.append(1.7e9 + np.arange(50.0), 0),
    ],
)
def test_describe_distinguishes_quantiles_of_narrow_range(values):
    titles, row = (
        line.split() for line in repr(make_log({"x": values}).describe()).splitlines()[:2]
    )
    cells = dict(zip(titles, row[1:], strict=True))
    displayed_values = [float(cells[title]) for title in ("min", "25%", "50%", "75%", "max")]
    expected = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    assert np.abs(displayed_values - expected).max() < np.diff(expected).min() / 2
