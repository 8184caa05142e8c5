import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view
from tensorlog_nb.stats.non_finite import find_non_finite_positions

from ..logs import DATA, DUMPS, get_log_path, load_without_warnings, make_log
from ..tools import get_html_text, run_tensorlog


def check_by_kind(log):
    return {finding.kind: finding for finding in log.check()}


def get_rows(finding):
    return [step.row for step in finding.observations]


@pytest.mark.parametrize(
    ("name", "expected_kinds"),
    [
        ("inline", []),
        ("inline-clang19", ["overwritten-feature"]),
        ("evict", ["nan"]),
        ("evict-scored", ["nan"]),
        ("priority", []),
        ("missing-outcomes", ["missing-outcome"]),
        ("cut-in-tensor", ["damage"]),
        ("zero-bytes", []),
        ("no-decisions", []),
    ],
)
@pytest.mark.slow
def test_serious_findings_fail_command_and_appear_in_overview(name, expected_kinds):
    log = load_without_warnings(name)
    assert [finding.kind for finding in log.check().serious] == expected_kinds
    assert run_tensorlog("check", get_log_path(name)).returncode == bool(expected_kinds)
    assert all(finding.explanation in get_html_text(log) for finding in log.check().serious)


def test_nan_finding_has_count_and_location():
    nan = check_by_kind(load_without_warnings("evict"))["nan"]
    assert nan.title == "87 NaNs in use_def_density" and "12, at [0, 14]" in nan.explanation
    assert (
        np.isnan(nan.observations["use_def_density"]).any((1, 2)).all() and get_rows(nan)[0] == 12
    )
    assert check_by_kind(load_without_warnings("priority"))["inf"].title == "92 infs in weight"


def test_nan_in_masked_cell_is_reported():
    log = make_log({"legal": [[1, 0], [1, 1]], "x": [[1, np.nan], [3, 5]]}).with_roles(mask="legal")
    assert get_rows(check_by_kind(log)["nan"]) == [0]


def test_masked_or_absent_action_is_illegal():
    columns = load_without_warnings("evict-scored")[:5].to_numpy()
    columns["index_to_evict"][1:4, 0] = 20, 33, -1
    log = make_log(columns)
    assert get_rows(check_by_kind(log)["illegal-action"]) == [
        1,
        2,
        3,
    ] and "Chose 20 illegal" in get_html_text(log[1])


def test_priority_log_reports_zero_features_and_negative_priority():
    zeros = {name: np.zeros(3) for name in ("li_size", "stage", "weight")}
    findings = check_by_kind(make_log(zeros | {"priority": [1.0, -1, 0]}))
    assert findings["all-zero-features"].serious and get_rows(findings["illegal-action"]) == [1]


def test_check_reports_runaway_constant_and_duplicate():
    lengths = [5, 0, 2, 1500, 4, 6]
    x = np.arange(sum(lengths))
    log = make_log(
        {"x": x, "copy": x.astype("int32"), "reversed": x[::-1], "one": x * 0 + 1},
        contexts=[(f"f{index}", length) for index, length in enumerate(lengths)],
    )
    findings = check_by_kind(log)
    assert not log.check().serious and findings["empty"].title == "1 empty context"
    assert len(findings["runaway"].observations) == 1500
    assert [list(findings[kind].features) for kind in ("duplicate", "constant")] == [
        ["x", "copy"],
        ["one"],
    ]


def test_ml_compiler_opt_advice_requires_compiler_log():
    columns = {name: np.arange(7.0) for name in ("li_size", "stage", "weight")}
    columns |= {"x": [np.nan, *range(6)], "one": np.ones(7)}
    options = {"contexts": [("f", 5), ("g", 2)], "scores": [None, *range(6)]}
    compiler_log = make_log(columns, **options)
    assert get_rows(check_by_kind(compiler_log)["too-short"]) == [
        5,
        6,
    ] and "too-short" not in check_by_kind(compiler_log[:1])
    del columns["stage"]
    for advice in "ml-compiler-opt", "vocabulary", "learns":
        assert advice in get_html_text(compiler_log.check())
        assert advice not in get_html_text(make_log(columns, **options).check())


def test_missing_last_outcome_is_not_serious():
    assert not check_by_kind(make_log({"x": [1, 2, 3]}, scores=[0, 0, None]))[
        "missing-outcome"
    ].serious


def write_log(path, *steps):
    with tl.Writer(path) as writer:
        for step in steps:
            writer.observe(step)
    return tl.load(path)


def test_first_nan_follows_write_order(tmp_path):
    finite, with_nan = np.ones(3), np.array([1, 1, np.nan])
    log = write_log(
        tmp_path / "a.log",
        {"weights": finite, "loss": 1.0},
        {"weights": finite, "late": with_nan, "loss": np.nan},
        {"weights": with_nan[::-1], "loss": np.nan},
    )
    log.save(tmp_path / "a.parquet")
    for variant in log, log[::-1], tl.load(tmp_path / "a.parquet"):
        (finding,) = variant.check().serious
        assert finding.title == "The first NaN is in late" and finding.title in get_html_text(
            variant
        )
        assert finding.features == ["late", "loss", "weights"] and sorted(get_rows(finding)) == [
            1,
            2,
        ]
    assert log[2:].check()[0].title == "The first NaN is in weights"


def test_sorted_names_do_not_determine_first_nan(tmp_path):
    # jax.jit returns a dict with sorted keys, so "attention" may have been computed from "embed".
    log = write_log(tmp_path / "a.log", {"attention": np.nan, "embed": np.nan, "head": 1.0})
    (finding,) = log.check().serious
    assert finding.title == "The first NaNs are in attention, embed"
    assert "origin is unknown" in finding.explanation and finding.features == ["attention", "embed"]


def test_nan_finding_mentions_earlier_infinity(tmp_path):
    log = write_log(tmp_path / "a.log", {"a": 1.0, "b": np.inf}, {"a": np.nan, "b": 1.0})
    (finding,) = log.check().serious
    assert "An infinity came before it, in b in observation 0" in finding.explanation


@pytest.mark.parametrize(
    ("values", "severity"),
    [([0, -np.inf], "warning"), ([0, np.inf], "error"), (-np.inf, "error")],
)
def test_mask_like_infinity_is_only_a_warning(tmp_path, values, severity):
    log = write_log(tmp_path / "a.log", {"x": values})
    assert check_by_kind(log)["inf"].severity == severity
    log.with_roles(infinite=["x"]).save(tmp_path / "b.log")
    assert check_by_kind(tl.load(tmp_path / "b.log"))["inf"].severity == "info"


@pytest.mark.parametrize("name", DUMPS)
def test_dump_has_one_finding_in_every_mode(name, tmp_path):
    log = tl.load(DUMPS[name])
    (finding,) = log.check().serious
    assert "step 2 of" in finding.explanation and "line 34" in finding.explanation
    first = int(find_non_finite_positions(get_view(log))[0])
    assert first == get_rows(finding)[0] and log[first].location.line == 34
    log[first:].save(tmp_path / "a.log")
    assert tl.load(tmp_path / "a.log").check()[0].explanation == log[first:].check()[0].explanation


def test_version_1_watch_log_is_checked():
    log = tl.load(DATA / "watch-1" / "train.log.gz")
    (finding,) = log.check().serious
    assert finding.title == "The first NaN comes from module 1, after an infinity from module 0"
    assert "step 1, at train.py line 7" in finding.explanation
    assert "Gradients of parameters" in get_html_text(log)


def test_checkpoint_nan_finding_names_its_file(tmp_path):
    for step, value in (1, 0.0), (2, np.nan):
        np.savez(tmp_path / f"step{step}.npz", weight=[1.0, value])
    assert "in observation 1 (step2.npz), at [1]" in tl.load(tmp_path).check()[0].explanation
