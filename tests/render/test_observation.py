"""Rendering of an observation, alone and compared with another."""

import numpy as np

import tensorlog_nb as tl
from tensorlog_nb.render.colormap import FADED
from tensorlog_nb.render.display import RenderedOutput
from tensorlog_nb.render.elements import Grid, HeatMap
from tensorlog_nb.render.results.observation import ObservationRenderer

from ..logs import load_without_warnings
from ..tools import get_html_text


def render_comparison(current, previous):
    return ObservationRenderer(current, previous).render_features(current)


def count_changed_cells(elements):
    grids = [element for element in elements if isinstance(element, Grid)]
    return sum(cell.mark == "changed" for grid in grids for _, row in grid.rows for cell in row)


def make_log_with_columns(**columns):
    log = tl.load(tl.sample("inline"))[:2]
    for name, values in columns.items():
        log = log.with_column(name, values)
    return log


def test_consecutive_illegal_columns_are_collapsed():
    observation = load_without_warnings("evict-scored")[12]
    (grid,) = [
        element for element in render_comparison(observation, None) if isinstance(element, Grid)
    ]
    titles = [title.text for title in grid.columns]
    assert (titles[:2], titles[-2:]) == (["32", "0"], ["14", "15–31"])
    assert grid.columns[grid.selected_column].text == str(int(observation["index_to_evict"]))


def test_changed_cells_are_marked_including_illegal_ones():
    log = tl.load(tl.sample())
    for index in 12, 200, 338:
        current, previous = log[index], log[0]
        pairs = [
            (current.array(name), previous.array(name))
            for name in current
            if current[name].size > 1
        ]
        difference_count = sum((~np.isclose(a, b, 0, 0, equal_nan=True)).sum() for a, b in pairs)
        assert count_changed_cells(render_comparison(current, previous)) == difference_count > 0


def test_changed_shapes_and_absent_features_are_marked():
    wide_tensor = np.zeros((2, 50, 50))
    wide_tensor[1, 7, 9] = 1
    log = make_log_with_columns(
        longer=[[1, 2], [1, 5, 3]],
        matrix=[[[1, 2], [3, 4]], [[1, 2], [0, 4]]],
        wide=wide_tensor,
        gone=[7, None],
        close=[1000.01, 1000.02],
    )
    elements = render_comparison(log[1], log[0])
    text = get_html_text(RenderedOutput(elements))
    assert (
        count_changed_cells(elements) == 3
        and "longer was [2]" in text
        and "gone 7 → absent" in text
    )
    assert "1000.01 → 1000.02" in text
    (heat_map,) = [element for element in elements if isinstance(element, HeatMap)]
    assert np.argwhere(heat_map.shades != FADED).tolist() == [[7, 9]]
    assert "gone absent → 7" in get_html_text(RenderedOutput(render_comparison(log[0], log[1])))
