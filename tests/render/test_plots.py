import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from PIL import Image

import tensorlog_nb as tl
from tensorlog_nb.analysis import points
from tensorlog_nb.core.view import get_view

from ..logs import get_log_path, load_without_warnings, make_log
from ..tools import run_tensorlog

EVICT = load_without_warnings("evict-scored")


@pytest.fixture(autouse=True)
def _draw_and_close_figures():
    pyplot.switch_backend("agg")
    original_params = dict(matplotlib.rcParams)
    yield
    for number in pyplot.get_fignums():
        pyplot.figure(number).canvas.draw()
    pyplot.close("all")
    assert dict(matplotlib.rcParams) == original_params


def get_bar_totals(ax):
    return [bars.get_data().values.sum() for bars in ax.patches if bars.get_fill()]


def get_caption(ax):
    return " ".join(text.get_text() for text in ax.texts)


def test_scores_are_final_costs():
    ax = pyplot.subplots()[1]
    assert (
        EVICT.plot.scores(ax=ax) is ax
        and get_bar_totals(ax) == [6]
        and "lower is better" in get_caption(ax)
    )
    assert EVICT.plot.scores("ecdf").lines[0].get_xdata()[1:].tolist() == [
        408,
        547,
        548,
        612,
        788,
        1026,
    ]
    assert [bar.get_width() for bar in EVICT.plot.scores("contexts").patches][:2] == [1026, 788]


def test_every_value_is_drawn_or_counted():
    ax = EVICT.plot.hist("use_def_density")
    assert get_bar_totals(ax) == [EVICT["mask"].sum() - 87] and "not drawn: 87 NaN" in get_caption(
        ax
    )
    assert get_bar_totals(EVICT.plot.hist("liverange_size", by="action")) == [5262 - 352, 352]
    assert get_bar_totals(EVICT[::-1].plot.hist("progress", by="context")) == [
        129,
        80,
        49,
        46,
        34,
        14,
    ]
    assert "5,175 points" in get_caption(
        EVICT.plot.scatter("progress", "use_def_density", "action")
    )
    assert "87 NaN" in get_caption(EVICT.plot.timeline("use_def_density"))


def test_integers_get_integer_bins_and_heavy_tails_a_log_axis():
    edges = EVICT.plot.hist("max_stage", by="progress").patches[0].get_data().edges
    assert edges.tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]
    log = make_log({"x": [*range(100), 10**9]})
    assert [log.plot.hist("x", log=mode).get_xscale() for mode in (None, False)] == [
        "symlog",
        "linear",
    ]


def test_many_points_are_drawn_as_complete_density():
    values = np.random.default_rng(0).normal(size=(2, 300, 100))
    mesh = make_log({"x": values[0], "y": values[1]}).plot.scatter("x", "y").collections[0]
    assert mesh.get_array().sum() == 30_000


@pytest.mark.parametrize(
    "values",
    [
        [5, 5],
        [np.nan, np.inf],
        [2**62, 2**62 + 1],
        [-1.7e308, 1.7e308],
        [0, 5e-324],
        [0.0] * 30 + [-1e300],
    ],
)
def test_axes_are_finite_for_extreme_values_and_mathtext_names(values):
    full_log = make_log(
        {r"$\bad$": values}, scores=[1] * len(values), contexts=[("_$^$", len(values))]
    )
    name = next(iter(full_log.features))
    for log in full_log, full_log[:0]:
        plots = log.plot
        axes = [plots.hist(name, "context"), plots.hist(name, log=True), plots.ecdf(name)]
        axes += [plots.timeline(name), plots.scatter(name, "score"), *plots.grid()]
        assert all(np.isfinite(ax.axis()).all() for ax in [*axes, plots.scores("contexts")])


def test_drift_plot_and_plot_command_draw_figures(tmp_path):
    assert len(tl.compare(EVICT[:99], EVICT[99:]).plot(3)) == 3
    run_tensorlog(
        "plot", get_log_path("priority"), "hist", "weight", "-o", tmp_path / "a.svg", check=True
    )
    assert "92 inf" in (tmp_path / "a.svg").read_text()


def test_matplotlib_accepts_tensors_as_arrays():
    assert pyplot.hist(EVICT["progress"])[0].shape == (10,)
    scores = load_without_warnings("missing-outcomes")["score"]
    assert np.ma.mean(scores) == 2.5 and np.isnan(pyplot.plot(scores)[0].get_xydata()).sum() == 2


def get_visible_ticks(axis):
    """Return the tick labels in view, by position."""
    low, high = sorted(axis.get_view_interval())
    labels = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
    return {
        index: label.get_text()
        for index, label in labels
        if low <= index <= high and label.get_text()
    }


def parse_tick_label(label):
    return float(label.replace("−", "-").replace("k", "e3").replace("M", "e6").replace("G", "e9"))


def assert_readable(ax):
    result = get_visible_ticks(ax.xaxis)
    assert len(result) > 1 and list(map(parse_tick_label, result.values())) == pytest.approx(
        list(result)
    )
    assert ("logarithmic" in ax.get_xlabel()) == (ax.get_xscale() != "linear")


def test_every_inliner_panel_has_readable_ticks():
    log = load_without_warnings("inline")
    panels = dict(zip(log.features, log.plot.grid(), strict=True))
    drifts = tl.compare(log[:9], log[9:]).plot(20)
    for ax in [*panels.values(), *drifts]:
        if "always" not in get_caption(ax):
            assert_readable(ax)
    assert list(get_visible_ticks(panels["inlining_default"].xaxis).values()) == ["0", "1"]
    assert {-10_000, -100, 0, 100} <= set(get_visible_ticks(panels["cost_estimate"].xaxis))


def test_tick_labels_match_tick_positions_for_any_range():
    generator = np.random.default_rng(0)
    scales, shifts = 10.0 ** generator.integers(-6, 9, 12), generator.choice([0, -3, 2000], 12)
    columns = [
        (generator.normal(size=50) + shift) * scale
        for scale, shift in zip(scales, shifts, strict=True)
    ]
    columns += [
        generator.lognormal(0, 4, 50),
        -generator.lognormal(9, 3, 50),
        np.arange(50) + 999_980,
    ]
    for ax in make_log({f"x{index}": values for index, values in enumerate(columns)}).plot.grid():
        assert_readable(ax)


def test_drift_legend_is_present_with_constant_feature():
    runs = [make_log({"x": [0, index], "same": [1, 1]}) for index in (1, 2)]
    (legend,) = tl.compare(*runs).plot()[-1].figure.legends
    assert [text.get_text()[:3] for text in legend.texts] == [" a:", " b:"]


def test_scatter_by_action_separates_chosen_candidates():
    ax = EVICT.plot.scatter("progress", "liverange_size", by="action")
    other_points, chosen_points = ax.collections
    chosen_sizes = EVICT["liverange_size"].array[
        range(352), 0, EVICT["index_to_evict"].array.ravel()
    ]
    assert chosen_points.get_offsets()[:, 1].tolist() == chosen_sizes.tolist()
    assert (
        len(other_points.get_offsets()) == 5262 - 352 and chosen_points.zorder > other_points.zorder
    )
    labels = (
        make_log({"progress": [1, 2], "pick": [0, 1]})
        .with_roles(action="pick")
        .plot.hist("progress", "action")
        .get_legend()
        .texts
    )
    assert [label.get_text() for label in labels] == [" pick: 0", " pick: 1"]


@pytest.mark.parametrize("kept_bytes", [0, 1 << 30])
@pytest.mark.parametrize("kind", ["normal", "heavy", "whole", "heavy whole", "wide whole"])
def test_density_counts_match_histogram2d(kind, kept_bytes, monkeypatch):
    monkeypatch.setattr(points, "MAX_RETAINED_BYTES", kept_bytes)
    x, y = np.random.default_rng(0).normal(size=(2, 300, 300))
    x = np.sinh(4 * x) if "heavy" in kind else 1e7 * x if "wide" in kind else 9 * x
    x = x.astype(np.int64) if "whole" in kind else x
    y[0, :7] = np.nan
    result = points.compute_points(get_view(make_log({"x": x, "y": y})), "x", "y", None)
    edges = [bins.edges for bins in result.bins]
    expected = np.histogram2d(x.ravel()[7:], y.ravel()[7:], edges)[0]
    assert (result.counts[0] == expected.T).all() and result.non_finite == 7


def test_missing_scores_are_reported():
    assert "2 observations without a score" in get_caption(
        load_without_warnings("missing-outcomes").plot.scores()
    )
    for kind in "hist", "ecdf", "contexts":
        assert "1 context without a score" in get_caption(EVICT[:200].plot.scores(kind))
        ax = EVICT[:20].plot.scores(kind)
        assert (
            not get_visible_ticks(ax.xaxis)
            and not get_visible_ticks(ax.yaxis)
            and "0 contexts" not in get_caption(ax)
        )


def test_single_score_is_shown_exactly():
    function = EVICT.contexts[2]
    ax = function.plot.scores()
    assert list(get_visible_ticks(ax.xaxis).values()) == ["547"] and ax.get_xlabel() == "final cost"
    assert get_caption(function.plot.grid("score")[0]) == "one value: 547"


def test_array_is_accepted_instead_of_feature_name():
    assert get_bar_totals(EVICT.plot.hist(EVICT["liverange_size"], by="action")) == [
        5262 - 352,
        352,
    ]
    assert get_bar_totals(EVICT.plot.hist(EVICT[0]["liverange_size"])) == [33]
    assert get_bar_totals(EVICT.plot.grid(EVICT["progress"] > 0.5)[0]) == [352]
    dots = EVICT.plot.scatter(np.arange(352), EVICT["progress"] * 2).collections[0].get_offsets()
    assert dots[:, 1].tolist() == (EVICT["progress"].array.ravel() * 2).tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hist", 3), "name or an array"),
        (("ecdf", None), "name or an array"),
        (("hist", ["progress"]), "name or an array"),
        (("timeline", np.arange(5)), "each of 352 observations"),
        (("hist", "progress", np.arange(352)), "with_column"),
        (("scores", 3), "No plot of scores"),
    ],
)
def test_invalid_argument_raises_descriptive_error(arguments, message):
    with pytest.raises(tl.TensorLogError, match=message):
        getattr(EVICT.plot, arguments[0])(*arguments[1:])


@pytest.mark.slow
def test_plots_are_transparent_in_dark_theme(lab):
    cell = "import tensorlog_nb as tl\nplot = tl.load(tl.sample()).plot\n"
    cell += (
        "plot.grid(['mask', 'progress']), plot.scores('contexts'), plot.hist('mask', 'context');"
    )
    with lab.run_cells(cell, theme="dark") as notebook:
        images = notebook.get_output(0).locator("img")
        images.nth(2).wait_for(timeout=60_000)
        for image in images.all():
            shades = np.asarray(Image.open(io.BytesIO(image.screenshot())).convert("L"))
            # Black text would be darker than the theme's own background.
            assert 10 < shades.min() <= shades[0, 0] < 40 and shades.max() < 220


@pytest.mark.parametrize("name", ["all-types", "inline", "evict-scored", "priority"])
def test_panels_do_not_overlap_or_exceed_figure(name):
    log = load_without_warnings(name)
    comparison = tl.compare(log[:9], log[9:])
    for axes in log.plot.grid(), comparison.plot(), comparison.plot(1):
        figure = axes[0].figure
        figure.draw_without_rendering()
        boxes = [artist.get_tightbbox() for artist in (*axes, *figure.legends, *figure.texts)]
        assert all(box.count_overlaps(boxes) == 1 for box in boxes)
        assert all(figure.bbox.count_contains(box.padded(-1).corners()) == 4 for box in boxes)


def test_outer_band_of_runs_plot_contrasts_with_dark_background():
    contexts = [(f"f{index}", 1) for index in range(8)]
    runs = [
        make_log({"x": range(8)}, scores=np.arange(1, 9) ** power, contexts=contexts)
        for power in (1.0, 1.1, 1.2)
    ]
    *rgb, alpha = tl.compare(*runs).plot().collections[-1].get_edgecolor()[0]
    background = 0x11 / 255
    blended_color = alpha * np.array(rgb) + (1 - alpha) * background
    luminance = blended_color**2.2 @ [0.2126, 0.7152, 0.0722]
    # WCAG requires a contrast ratio of 3 for graphics.
    assert (luminance + 0.05) / (background**2.2 + 0.05) > 3
