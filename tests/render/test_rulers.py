"""The position of a marked element, read from the rulers, is its index."""

import re
from html import unescape
from itertools import accumulate
from urllib.parse import unquote

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorlog_nb as tl
from tensorlog_nb.render.colormap import NAN
from tensorlog_nb.render.display import render_elements
from tensorlog_nb.render.elements import HeatMap

ROW_TICK = r'<div style="padding-right[^"]*;height:([\d.]+)px">([^<]*)</div>'
COLUMN_TICK = r'<span style="min-width:0;padding-top[^"]*;width:([\d.]+)%">([^<]*) </span>'


def make_tensor_with_nan(shape, fractions):
    index = tuple(
        int(fraction * length) for fraction, length in zip(fractions, shape, strict=False)
    )
    values = np.random.default_rng(0).random(shape, np.float32) - 0.5
    values[index] = np.nan
    return tl.tensor(values).show(kind="heatmap"), index


def get_heat_map(tensor):
    return next(element for element in render_elements(tensor) if isinstance(element, HeatMap))


def read_ruler(ticks, position, pixels_per_index):
    """Return the preceding tick's number plus the distance from it, as a user would read it."""
    starts = accumulate((size for size, _ in ticks), initial=0)
    start, label = max(
        (s, text) for s, (_, text) in zip(starts, ticks, strict=False) if s < position
    )
    return int(label) + (position - start) / pixels_per_index


def read_nan_position(tensor, row_step=1, column_step=1):
    """Return the NaN's reading on the row ruler and on the column ruler of the HTML."""
    heat_map = get_heat_map(tensor)
    html = tensor._repr_html_()
    size = re.search(r'width="(\d+)" height="(\d+)" alt="heat map"', html)
    width, height = map(int, size.groups())
    row_ticks = [(float(pixels), text) for pixels, text in re.findall(ROW_TICK, html)]
    column_ticks = [(float(p) * width / 100, text) for p, text in re.findall(COLUMN_TICK, html)]
    y, x = (np.argwhere(heat_map.shades == NAN)[0] + 0.5) / heat_map.shades.shape * (height, width)
    return (
        read_ruler(row_ticks, y, height / len(heat_map.rows) / row_step),
        read_ruler(column_ticks, x, width / len(heat_map.columns) / column_step),
    )


FRACTIONS = st.tuples(*[st.floats(0, 0.999)] * 4)


@settings(max_examples=30)
@given(st.integers(70, 200), st.integers(100, 300), st.sampled_from([2, 3, 7]), FRACTIONS)
@example(512, 512, 3, (300 / 512, 400 / 512, 0.5, 0.5))
def test_nan_in_sheet_with_omitted_ranges_reads_as_its_index(rows, columns, side, fractions):
    tensor, index = make_tensor_with_nan((rows + 20, columns + 30, side, side), fractions)
    assert tuple(map(int, read_nan_position(tensor))) == index[:2]
    assert "stroke-dasharray" in tensor._repr_html_()

    lines = str(tensor).splitlines()
    (line,) = [line for line in lines if re.match(r" *\d+ [^ a]*N(?!a)", line)]
    ruler = next(line for line in lines if re.fullmatch(r"[ \d]+", line))
    row_step, column_step = map(int, re.search(r"covers (\d+) × (\d+)", str(tensor)).groups())
    position = line.index("N")
    tick = [tick for tick in re.finditer(r"\d+", ruler) if tick.start() <= position][-1]
    column = int(tick[0]) + (position - tick.start()) * column_step / (side + 1)
    assert "┊" not in line[tick.start() : position]
    assert 0 <= index[0] - int(line.split()[0]) <= row_step / (side + 1) + 1
    assert abs(index[1] - column) <= column_step / (side + 1) + 1


@settings(max_examples=30)
@given(st.integers(50, 1200), st.integers(50, 1200), FRACTIONS)
def test_nan_in_matrix_reads_as_its_index_within_one_cell(rows, columns, fractions):
    tensor, index = make_tensor_with_nan((rows, columns), fractions)
    heat_map = get_heat_map(tensor)
    steps = heat_map.rows.step, heat_map.columns.step
    errors = np.abs(np.subtract(read_nan_position(tensor, *steps), index))
    assert (errors <= np.array(steps) / 2 + 0.2).all()


def test_wrapped_sheet_offsets_follow_the_stride_of_a_slice():
    tensor, _ = make_tensor_with_nan((300, 5, 5), (0.5, 0, 0))
    heat_map = get_heat_map(tensor[::3])
    row, column = np.argwhere(heat_map.shades == NAN)[0] // heat_map.tile
    assert int(heat_map.rows[row]) + int(heat_map.columns[column]) == 150


def test_nans_on_antidiagonal_are_not_all_omitted():
    values = np.zeros((300, 300, 3, 3), np.float32)
    values[range(300), range(299, -1, -1)] = np.nan
    heat_map = get_heat_map(tl.tensor(values))
    drawn_count = (heat_map.shades == NAN).sum() // 9
    assert drawn_count and f"{300 - drawn_count} with NaN or inf" in str(tl.tensor(values))


@pytest.mark.parametrize(("head_count", "token_count", "stride"), [(1, 99, 1), (12, 49, 3)])
def test_key_labels_are_centered_on_their_columns(head_count, token_count, stride):
    tokens = [f"t{index}" for index in range(token_count)]
    values = np.ones((head_count, token_count, token_count))
    html = unescape(tl.tensor(values, labels={1: tokens, 2: tokens})._repr_html_())
    width = int(re.search(r'width="(\d+)" height="\d+" alt="heat map"', html)[1])
    labels = re.findall(r"y='([\d.]+)'>t(\d+)", unquote(html))
    assert len(labels) == head_count * (token_count // stride)
    assert all(int((float(y) - 3) * token_count / width) == int(index) for y, index in labels)
