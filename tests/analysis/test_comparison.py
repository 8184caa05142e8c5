import io
import json
import shutil
from copy import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view

from ..logs import DATA, encode_log, load_without_warnings, make_log, save_as_foreign_trace
from ..tools import get_html_text, run_tensorlog

EVICT = load_without_warnings("evict-scored")
RUNS = DATA / "two-runs"
SIZE, SPILLS = tl.Scoring("size", "lower", final=True), tl.Scoring("spills", "lower", final=True)


def make_scored_corpus(scores, *scorings, policy=""):
    """Return a corpus with a one-step module for each score."""
    log = tl.load(
        [
            io.BytesIO(encode_log({"x": [index]}, scores=[score], contexts=[(f"f{index}", 1)]))
            for index, score in enumerate(scores)
        ]
    )
    modules = [
        tl.Module(f"m{index}", scoring, policy=policy)
        for index, scoring in enumerate(scorings or [SIZE] * len(scores))
    ]
    view = get_view(log)
    files = [file._replace(name=f"m{index}") for index, file in enumerate(view.log_index.files)]
    return view.with_log_index(files=files).with_metadata(modules=modules).to_log()


def make_trace(path, records):
    """Save and load a trace. Each record is a pair of its step values and its reward."""
    steps = [value for values, _ in records for value in values]
    rewards = [reward for values, reward in records for _ in values]
    contexts = [("", len(values)) for values, _ in records]
    save_as_foreign_trace(make_log({"x": steps}, scores=rewards, contexts=contexts), path)
    return tl.load(path).with_roles(better="higher")


def get_verdict(comparison):
    return comparison.total_change, comparison.wins, comparison.ties, comparison.losses


def test_contexts_are_paired_by_name_and_not_by_id():
    a = make_log(
        {"x": [1, 2, 3, 4, 5, 6], "old": range(6)},
        scores=[1] * 6,
        contexts=[("f", 2), ("g", 3), ("a", 1)],
    )
    b = make_log(
        {"x": [3, 9, 1, 2, 7]}, scores=[2, 2, 1, 0, 1], contexts=[("g", 2), ("f", 2), ("b", 1)]
    )
    comparison = tl.compare(a.with_roles(better="lower"), b)
    assert comparison.divergence == ("g", 1, ["x"], a[3], b[1])
    assert (comparison.total_change, comparison.wins, comparison.ties, comparison.losses) == (
        0,
        1,
        0,
        1,
    )
    assert [entry.context for entry in comparison.scored] == ["g", "f"]
    assert (list(comparison.schema), comparison.only_in_a, comparison.only_in_b) == (
        ["old"],
        ["a"],
        ["b"],
    )
    assert comparison.drift[0].distance == pytest.approx(0.4)


def test_early_end_is_divergence_and_nans_are_equal():
    assert tl.compare(EVICT, tl.load(tl.sample())).divergence is None
    assert tl.compare(EVICT, EVICT[:50]).divergence[1:] == (4, [], EVICT[50], None)


def test_new_nans_count_as_drift_and_missing_score_is_not_a_win():
    a = make_log({"x": [1.0, 2], "y": [1.0, 1]}, scores=[1, 2])
    comparison = tl.compare(a, make_log({"x": [np.nan] * 2, "y": [1, np.nan]}, scores=[1, None]))
    assert [entry[:2] for entry in comparison.drift] == [
        ("x", 1),
        ("y", 0.5),
    ] and "2 NaN" in get_html_text(comparison)
    assert comparison.total_change is None


@pytest.mark.parametrize("runs_with_keys", ["", "a", "ab"])
def test_real_traces_in_different_orders_tie(runs_with_keys):
    a, b = (
        tl.load(
            RUNS / f"{run}.tfrecord.xz", keys=RUNS / f"{run}.csv" if run in runs_with_keys else None
        )
        for run in "ab"
    )
    comparison = tl.compare(a, b)
    assert (get_verdict(comparison), comparison.divergence) == ((0, 0, 8, 0), None)
    names = [(RUNS / f"{run}.csv").read_text(encoding="utf-8").split() for run in "ab"]
    assert all(names[0][left] == names[1][right] for left, right in comparison.alignment.pairs)


def test_performance_file_names_modules_and_functions(tmp_path):
    make_trace(tmp_path / "t", [([1], 0.5), ([2], 0.25), ([3, 4], 0)])
    text = "\ufeffa,b.o,_Z1fv,10,1e1\r\na,b.o,g,7.5,7.5\r\nc.o,_Z1fv,3,nan\r\n"
    (tmp_path / "keys").write_text(text, encoding="utf-8")
    log = tl.load(tmp_path / "t", keys=tmp_path / "keys")
    log.save(tmp_path / "saved.log")
    for run in log, tl.load(tmp_path / "saved.log"):
        assert (run.files.names, run.contexts.names) == (["a,b.o", "c.o"], ["_Z1fv", "g", "_Z1fv"])
        assert len(run.where("file == 'c.o'")) == 2 and tl.compare(log, run).ties == 3
    (tmp_path / "keys").write_text(text.replace(",7.5,7.5", ""), encoding="utf-8")
    with pytest.raises(tl.UsageError, match="Line 2"):
        tl.load(tmp_path / "t", keys=tmp_path / "keys")


@pytest.mark.parametrize(
    "row_format", ["{};default;1;2", '"{}","default","1","2"', "{},default,1,2,\n"]
)
def test_performance_file_saved_by_spreadsheet_loads(row_format, tmp_path):
    make_trace(tmp_path / "t", [([1], 0), ([2], 0)])
    (tmp_path / "keys").write_text("\n".join(map(row_format.format, "ab")), encoding="utf-8")
    assert tl.load(tmp_path / "t", keys=tmp_path / "keys").contexts.names == ["a", "b"]


def test_records_pair_by_first_step_and_unpaired_records_are_summed(tmp_path):
    a = make_trace(
        tmp_path / "a", [([1, 5], 1), ([2, 5], 2), ([3, 1], 4), ([3, 2], 8), ([3, 3], 0)]
    )
    b = make_trace(
        tmp_path / "b", [([3, 3], 0), ([3, 8], 9), ([2, 6, 7], 1), ([3, 9], 6), ([1, 5], 1)]
    )
    comparison = tl.compare(a, b)
    assert comparison.alignment.pairs.tolist() == [[0, 4], [1, 2], [4, 0]]
    assert get_verdict(comparison) == (2, 0, 2, 1) and comparison.worst().divergence.step == 1
    assert "2 records of a and 2 of b could not be paired" in get_html_text(comparison)
    partial_comparison = tl.compare(a, b[:7])
    assert partial_comparison.unidentified is None and partial_comparison.total_change == -1
    assert tl.compare([a, b, b]).to_records()[2]["change"] == 2


def test_values_are_compared_across_dtypes_and_other_features_are_listed():
    a = make_log({"x": np.float64([1, 2, 3]), "n": [2**53 + 1] * 3, "v": np.ones((3, 2))})
    shared_columns = {"x": np.int8([1, 2, 3]), "v": np.ones((3, 4))}
    comparison = tl.compare(a, make_log(shared_columns))
    assert comparison.divergence is None and "Not compared: n, v" in get_html_text(comparison)
    assert comparison.drift[0].distance == 0
    comparison = tl.compare(
        a, make_log({"x": np.float32([100, 200, 300]), "n": np.full(3, 2.0**53)})
    )
    assert comparison.divergence[1:3] == (0, ["x", "n"]) and comparison.drift[0][:2] == ("x", 1)


@pytest.mark.parametrize("side", [0, 1])
def test_roles_of_one_run_apply_to_both(side):
    runs = [make_log({"x": [[1, n]], "legal": [[1, 0]]}, scores=[n]) for n in (2, 3)]
    runs[side] = runs[side].with_roles(mask="legal", better="higher")
    comparison = tl.compare(*runs)
    assert get_verdict(comparison) == (1, 1, 0, 0) and not any(
        drift.distance for drift in comparison.drift
    )
    with pytest.raises(tl.UsageError, match="same direction"):
        tl.compare(runs[side], runs[1 - side].with_roles(better="lower"))


def test_runs_with_same_file_name_get_distinct_labels(tmp_path):
    for name in "old", "new":
        (tmp_path / name).mkdir()
        shutil.copy(tl.sample(), tmp_path / name / "run.log")
    text = get_html_text(tl.compare(tmp_path / "old/run.log", tmp_path / "new/run.log"))
    assert "a old/run.log policy not recorded" in text and "b new/run.log" in text


def test_nan_score_is_attributed_to_its_run():
    comparison = tl.compare(
        make_scored_corpus([1, 2, np.inf], policy="never"),
        make_scored_corpus([np.nan, 1, np.inf], policy="always"),
    )
    assert get_verdict(comparison)[1:] == (1, 1, 0) and np.isnan(comparison.total_change)
    assert "1 with a NaN score in b" in get_html_text(comparison) and np.isnan(
        comparison.worst().total_change
    )
    assert "policy never" in get_html_text(comparison) and "policy always" in get_html_text(
        comparison
    )


def test_different_measures_are_never_summed():
    comparison = tl.compare(
        make_scored_corpus([10, 10], SIZE, SPILLS), make_scored_corpus([9, 12], SIZE, SPILLS)
    )
    assert get_verdict(comparison) == (None, 1, 0, 1)
    assert {name: total.change for name, total in comparison.totals.items()} == {
        "size": -1,
        "spills": 2,
    }
    comparison = tl.compare(
        make_scored_corpus([10, 10]), make_scored_corpus([9, 12], SPILLS, SPILLS)
    )
    assert get_verdict(comparison) == (
        None,
        0,
        0,
        0,
    ) and "measure different things" in get_html_text(comparison)


def test_mixed_corpus_uses_scoring_of_each_module():
    parts = [io.BytesIO(encode_log({"x": [1, 2]}, scores=[3, 4])) for _ in range(2)]
    modules = [tl.Module(scoring=SIZE), tl.Module(scoring=tl.Scoring())]
    log = get_view(tl.load(parts)).with_metadata(modules=modules).to_log()
    assert log.describe_contexts().scores.tolist() == [4, 7]
    assert log[[0, 2]].describe_contexts().scores.tolist() == [None, 3]


@pytest.mark.parametrize("suffix", ["", ".log", ".parquet"])
def test_partial_sum_is_not_compared_with_full_sum(suffix, tmp_path):
    data = encode_log({"x": range(6)}, scores=[1] * 6, contexts=[("f", 2), ("g", 4)])
    full_log = load_without_warnings(data)
    for part in load_without_warnings(data[:-70]), full_log[:4]:
        if suffix:
            part.save(path := tmp_path / f"{len(part.problems)}{suffix}")
            part = load_without_warnings(path)
        assert get_verdict(tl.compare(full_log, part)) == (0, 0, 1, 0)
    assert load_without_warnings(data[:-70]).describe_contexts().scores.tolist() == [2, None]
    assert tl.compare(full_log[:4], full_log[:3]).total_change == -1


def test_result_without_observations_is_compared():
    names = [("f0", 0), ("f1", 0)]
    empty = get_view(load_without_warnings(encode_log({"y": []}, contexts=names)))
    default = empty.with_metadata(modules=[tl.Module(scoring=SIZE)], results={0: 5, 1: 5}).to_log()
    policy = make_log({"x": [1, 2]}, scores=[7, 4], contexts=[("f0", 1), ("f1", 1)])
    comparison = tl.compare(
        default, get_view(policy).with_metadata(modules=[tl.Module(scoring=SIZE)])
    )
    assert (get_verdict(comparison), comparison.divergence, comparison.worst().total_change) == (
        (1, 1, 0, 1),
        None,
        2,
    )
    assert "only scores are compared" in get_html_text(
        comparison
    ) and "Schema" not in get_html_text(comparison)


def test_single_modules_of_two_corpora_pair_only_by_name():
    a = make_scored_corpus([1, 2])
    assert tl.compare(a.files[1], a.files[1]).ties == 1
    assert not tl.compare(a.files[0], a.files[1]).contexts


def test_network_logs_suggest_diff():
    layers = make_log({"conv": np.ones((2, 3))})
    assert "tl.diff" in get_html_text(tl.compare(layers, layers))
    assert "tl.diff" not in get_html_text(tl.compare(EVICT, EVICT))


def test_many_runs_report_totals_spread_and_regressions():
    sizes = {"default": [100, 200, 400], "early": [110, 200, 440], "late": [105, 150, 300]}
    runs = tl.compare({name: make_scored_corpus(values) for name, values in sizes.items()})
    table = runs.to_pandas()
    assert table["total"].tolist() == [700, 750, 555] and table["change"].tolist() == [0, 50, -145]
    assert table.loc["late", ["wins", "losses", "min", "max"]].tolist() == [2, 1, -0.25, 0.05]
    assert runs.best == "late" and "-145 (-20.71%)" in get_html_text(runs)
    assert runs.worse == {"m2": {"early": 40, "late": -100}, "m0": {"early": 10, "late": 5}}
    assert list(runs.worse) == ["m2", "m0"]
    assert (runs["early"].total_change, runs.pair("early", -1).total_change) == (50, -195)
    assert runs.plot().lines[0].get_ydata().tolist() == [0, 50 / 700, -145 / 700]


def test_many_totals_cover_the_same_modules():
    runs = tl.compare(
        make_scored_corpus([1, 2, 40]),
        make_scored_corpus([1, 3]),
        make_scored_corpus([1, 1, 90]),
        EVICT,
    )
    assert [run["change"] for run in runs.to_records()] == [0, 1, -1, None]
    assert runs.left_out == 1 and "1 context of the first run left out" in get_html_text(runs)
    with pytest.raises(tl.UsageError, match="two runs"):
        tl.compare(EVICT)


@pytest.mark.slow
def test_compare_command_takes_keys_for_each_run():
    a, b = RUNS / "a.tfrecord.xz", RUNS / "b.tfrecord.xz"
    keys = [f"--keys={RUNS / run}.csv" for run in "aba"]
    data = json.loads(run_tensorlog("compare", a, b, a, *keys, "--json").stdout)
    assert [run["ties"] for run in data["runs"]] == [8, 8, 8]
    assert "once for each log" in run_tensorlog("compare", a, b, keys[0]).stderr


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=20)] * 2)
def test_drift_equals_kolmogorov_smirnov_statistic(first, second):
    fractions = [(np.array(values)[:, None] <= np.arange(10)).mean(0) for values in (first, second)]
    comparison = tl.compare(make_log({"x": first}), make_log({"x": np.float32(second)}))
    assert comparison.drift[0].distance == pytest.approx(np.abs(np.subtract(*fractions)).max())


@pytest.mark.parametrize("row", [0, 1, 2, 39])
def test_divergence_is_found_in_any_batch(row, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.analysis.comparison.feature_differences.CHUNK_BYTES", 100)
    values = np.arange(40)
    assert (
        tl.compare(
            make_log({"x": values}), make_log({"x": values + (values >= row)})
        ).divergence.step
        == row
    )


def test_selection_without_final_score_has_no_total(tmp_path):
    log, warning = tl.load(tl.sample()), "The selection excludes some scores"
    log[:50].save(tmp_path / "part.log")
    for part in log[:50], tl.load(tmp_path / "part.log"):
        assert warning in get_html_text(tl.compare(log, part))
        assert tl.compare(log, part).total_change is None
    for full_log in log, log[10:]:
        assert warning not in get_html_text(tl.compare(log, full_log))


def test_many_runs_display_distinct_policy_names():
    log = get_view(tl.load(tl.sample()))
    (module,), runs = log.metadata.modules, {}
    for name in "ab", "cd", "ef":
        policy = f"/experiments/inlining/checkpoints/{name}"
        runs[name[0]] = log.with_metadata(modules=[replace(module, policy=policy)]).to_log()
    assert all(f"/{name} " in get_html_text(tl.compare(runs)) for name in ("ab", "cd", "ef"))


def test_worst_of_unscored_runs_explains_how_to_record_scores():
    log = tl.load(io.BytesIO(encode_log({"x": [1]})))
    with pytest.raises(tl.TensorLogError, match='score="size"'):
        tl.compare(log, log).worst()


def test_unknown_direction_has_no_verdict():
    a, b = (make_log({"x": [1]}, scores=[score]) for score in (1, 2))
    comparison, runs = tl.compare(a, b), tl.compare([a, b])
    assert get_verdict(comparison) == (1, None, 0, None)
    assert (runs.best, runs.worse, runs.to_records()[1]["wins"]) == (None, None, None)
    assert "No verdict" in get_html_text(comparison) and "No verdict" in get_html_text(runs)
    with pytest.raises(tl.UsageError, match="with_roles"):
        comparison.worst()
    assert get_verdict(tl.compare(a, a)) == (0, 0, 1, 0)


def test_skipped_contexts_and_features_are_in_display_json_and_exit_status(tmp_path):
    contexts = [("f", 1), ("g", 1), ("h", 1)]
    a = make_log({"x": [1, 2, 3], "y": [1, 2, 3]}, scores=[1, 1, 1], contexts=contexts)
    b = make_log({"x": [1, 2]}, scores=[1, None], contexts=contexts[:2])
    expected = [
        ("context", "h", "only in a"),
        ("context", "g", "no score in b"),
        ("tensor", "y", "only in a"),
    ]
    assert tl.compare(a, b).skipped == expected and tl.compare(a, a).skipped == []
    assert "does not cover 2 contexts" in get_html_text(tl.compare(a, b))
    assert [entry.name for entry in tl.compare([a, a, b]).skipped] == ["h", "g"]
    a.save(tmp_path / "a.log")
    b.save(tmp_path / "b.log")
    process = run_tensorlog("compare", "a.log", "b.log", "--json", cwd=tmp_path)
    assert [tuple(entry.values()) for entry in json.loads(process.stdout)["skipped"]] == expected
    assert process.returncode == 4


def test_worst_states_that_every_context_ties():
    a, b = make_scored_corpus([1, 2]), make_scored_corpus([1, 3])
    assert "Every context ties" in get_html_text(tl.compare(a, a).worst())
    assert "Every context ties" not in get_html_text(tl.compare(a, b).worst(1))


def test_drift_table_is_collapsed_unless_drift_is_large():
    values = np.arange(100)
    small_drift, large_drift = (
        tl.compare(make_log({"x": values}), make_log({"x": values + shift})) for shift in (5, 50)
    )
    assert "the largest is 0.05" in repr(small_drift) and "mean a" not in repr(small_drift)
    assert "mean a" in repr(large_drift)
