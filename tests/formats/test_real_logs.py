"""Logs from real compilers load with the values that independent readers found."""

import hashlib
import json

import numpy as np
import pytest

import tensorlog_nb as tl

from ..logs import DATA, SAMPLES, get_log_content, get_log_path, load_without_warnings

EXPECTED = json.loads((DATA / "expected.json").read_text())


def get_context_lengths(log):
    return [(context.name, len(context)) for context in log.contexts]


@pytest.mark.parametrize("name", SAMPLES)
def test_values_are_bit_exact(name):
    log, expected = tl.load(tl.sample(name), strict=True), EXPECTED[f"{name}.log"]
    assert len(log) == expected["observations"]
    assert get_context_lengths(log) == [tuple(item) for item in expected["contexts"]]
    arrays = log.to_numpy()
    assert list(arrays) == list(expected["features"])
    for feature, array in arrays.items():
        digest = hashlib.sha256(array.tobytes()).hexdigest()[:16]
        assert {"shape": list(array.shape), "sha256": digest} == expected["features"][feature]
        assert type(array) is np.ndarray
        assert array.flags.c_contiguous and array.flags.aligned and array.flags.writeable
        assert np.stack([item[feature] for item in log]).tobytes() == array.tobytes()


def test_final_scores_are_code_sizes():
    log = load_without_warnings("evict-scored")
    final_scores = [context[-1].score for context in log.contexts if len(context)]
    assert final_scores == [547, 548, 1026, 612, 408, 788]
    assert load_without_warnings("evict").scores is None


@pytest.mark.parametrize(
    ("name", "features", "reason"),
    [
        ("zero-bytes", 0, "file is empty"),
        ("header-only", 2, "only a header"),
        ("no-decisions", 39, "made no decision"),
    ],
)
def test_empty_log_display_states_the_cause(name, features, reason):
    log = tl.load(get_log_path(name), strict=True)
    assert (len(log), len(log.features)) == (0, features)
    assert reason in log._repr_html_()
    assert all(len(array) == 0 for array in log.to_numpy().values())


def test_empty_contexts_are_kept():
    log = load_without_warnings("empty-contexts")
    assert get_context_lengths(log) == list(zip("abcde", [0, 2, 0, 1, 0], strict=True))
    assert log.scores.tolist() == [0, 7, 9]


def test_missing_outcome_is_masked():
    log = load_without_warnings("missing-outcomes")
    assert log["x"].ravel().tolist() == [1, 2, 3, 4]
    assert log.scores.tolist() == [item.score for item in log] == [0, None, 5, None]
    assert log.problems == []


def test_repeated_context_keeps_its_first_outcome():
    log = load_without_warnings("repeated-context")
    assert get_context_lengths(log) == [("", 2), ("", 2)]
    assert log.scores.tolist() == [0, 7, 0, 9]
    assert [item.id for item in log] == [0, 1, 2, 3]
    assert get_context_lengths(log.context("")) == get_context_lengths(log)


def test_duplicate_feature_names_are_both_accessible():
    log = load_without_warnings("duplicate-feature")
    assert log["x"].tolist() == [[1], [2]]
    assert log["x_2"].tolist() == [[1.5, -1], [2.5, -2]]
    assert log.features["x_2"].name == "x"


def test_second_header_continues_the_log():
    log = load_without_warnings("second-header")
    assert [len(item) for item in log.contexts] == [3, 3]
    assert log.problems == []


def test_unusual_names_are_preserved():
    names = ["", "", "a\ufffd", "a\ufffd", '<b>\n"', "\x01-[X y:]"]
    assert get_context_lengths(load_without_warnings("odd-names")) == [(name, 2) for name in names]


def test_truncated_tensor_keeps_preceding_observations():
    with pytest.warns(
        tl.TensorLogWarning, match="64 observations before it are intact"
    ) as recorded_warnings:
        log = tl.load(get_log_path("cut-in-tensor"))
    assert len(recorded_warnings) == 1
    assert get_log_content(log) == get_log_content(load_without_warnings("inline")[:64])
    (problem,) = log.problems
    assert problem.byte_offset == get_log_path("inline").read_bytes().rindex(b'{"observation":64}')
    assert (problem.path, problem.context) == (str(get_log_path("cut-in-tensor")), "")
    with pytest.raises(tl.TruncatedLogError, match=r"needs 8 bytes but \d remain") as error:
        tl.load(get_log_path("cut-in-tensor"), strict=True)
    assert error.value.problem == problem


def test_unknown_event_is_named_in_problem():
    log = load_without_warnings("unknown-event")
    assert len(log) == 2
    assert "'heuristic'" in log.problems[0].cause
