"""Saved policies, and their actions on a log."""

import lzma
import pickle
import sys

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.analysis.policies import evaluation

from ..logs import load_without_warnings, make_log, repeat_log_bytes
from ..policies import (
    EXPECTED_ACTIONS,
    MODELS,
    write_onnx_model,
    write_policy_directory,
    write_threshold_model,
)
from ..tools import get_html_text


@pytest.fixture
def log():
    return load_without_warnings("inline")


def read_column(log, name="policy"):
    return log[name].array.ravel().tolist()


@pytest.mark.parametrize("name", EXPECTED_ACTIONS)
def test_litert_actions_equal_tensorflow_actions(name, tmp_path, capfd):
    log = load_without_warnings(name)
    directory = write_policy_directory(tmp_path / "run" / "saved_policy", name)
    for path in directory, str(directory / "model.tflite"), directory.parent, MODELS[name]:
        assert read_column(log.with_policy(path)) == EXPECTED_ACTIONS[name]
    policy = pickle.loads(pickle.dumps(tl.load_policy(directory)))
    assert [policy(step) for step in log] == EXPECTED_ACTIONS[name]
    assert read_column(log[[9, 2, 2]].with_policy(policy)) == [
        EXPECTED_ACTIONS[name][index] for index in (9, 2, 2)
    ]
    assert len(log[:0].with_policy(policy)) == 0 and "reward" not in get_html_text(policy)
    assert capfd.readouterr().err == ""


def test_long_log_is_evaluated_in_order():
    log = load_without_warnings(repeat_log_bytes("evict", 8 << 20))
    copies = len(log) // len(EXPECTED_ACTIONS["evict"])
    assert read_column(log.with_policy(MODELS["evict"])) == EXPECTED_ACTIONS["evict"] * copies


@pytest.mark.parametrize(
    "options", [{}, {"batch": 1}, {"save_as_external_data": True, "size_threshold": 0}]
)
def test_onnx_logits_become_a_column(log, tmp_path, options):
    policy = pickle.loads(
        pickle.dumps(tl.load_policy(write_threshold_model(tmp_path / "m", **options)))
    )
    costs, evaluated_log = log["cost_estimate"].array[:, 0], log.with_policy(policy, "m")
    assert (
        read_column(evaluated_log, "m") == (costs < 100).tolist() == [policy(step) for step in log]
    )
    assert evaluated_log["m_logits"].array.tolist() == [[cost, 100] for cost in costs]
    evaluated_log.with_policy(policy, "m").save(tmp_path / "asked.log")
    assert len(tl.load(tmp_path / "asked.log").where("m_logits[0] > m_logits[1]")) == 7


def test_agreement_compares_policy_actions_with_logged_actions(log):
    agreement = log.agreement(lambda step: step.array("cost_estimate") < 100)
    is_different = (log["cost_estimate"].array < 100) != log["inlining_default"].array
    assert [step.row for step in agreement.disagreements] == np.flatnonzero(is_different).tolist()
    assert agreement.rate == 1 - is_different.mean() and "<lambda>" in get_html_text(agreement)
    assert log.with_policy("never").agreement(MODELS["inline"]).rate == 1


def test_features_are_ranked_by_model_sensitivity(log, tmp_path, monkeypatch):
    ranking = log.rank_features(write_threshold_model(tmp_path / "m.onnx"))
    inlined_fraction = (log["cost_estimate"].array < 100).mean()
    assert ranking[0] == (
        "cost_estimate",
        pytest.approx(2 * inlined_fraction * (1 - inlined_fraction), abs=0.1),
    )
    assert len(ranking) == 1 and "inlining_default" in ranking.unread
    monkeypatch.setattr(evaluation, "MAX_SHUFFLED_OBSERVATIONS", 40)
    ranking = log.rank_features(lambda step: step.array("callee_users") < 3)
    assert [name for name, changed_fraction in ranking if changed_fraction] == ["callee_users"]
    assert "a sample of 40" in get_html_text(ranking)


def test_only_legal_candidates_are_shuffled():
    def choose_lightest_candidate(step):
        sizes, is_legal = step.array("liverange_size"), step.array("mask") != 0
        assert not sizes[~is_legal].any()
        return np.where(is_legal, sizes, np.inf).argmin()

    ranking = load_without_warnings("evict")[:60].rank_features(choose_lightest_candidate)
    assert [name for name, changed_fraction in ranking if changed_fraction] == ["liverange_size"]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("(int64[1] cost) => (int64[1] a) { a = Identity(cost) }", "lack: cost. The closest"),
        ("(int64[3] threshold) => (int64[3] a) { a = Abs(threshold) }", r"shape \[3\], got"),
        ("(int8[1] cost_estimate) => (int8[1] a) { a = Abs(cost_estimate) }", "as int8"),
        ("(int64[1] node_count) => (int64[1] a) { a = Abs(node_count) }", "must be True or False"),
        ("(string[1] s) => (string[1] a) { a = Identity(s) }", "is not a policy"),
        (
            "(float[N] threshold) => (float[M] a) { a = Concat<axis = 0>(threshold, threshold) }",
            "failed",
        ),
        (
            "(float[1] threshold) => (float[2] a) { a = Concat<axis = 0>(threshold, threshold) }",
            "returns 2 numbers .* argmax",
        ),
    ],
)
def test_incompatible_model_raises_usage_error(log, tmp_path, graph, message):
    with pytest.raises(tl.UsageError, match=message):
        log.with_policy(write_onnx_model(tmp_path / "m.onnx", graph))


def test_invalid_policy_argument_raises_error(log):
    mixed_log = tl.load([tl.sample("evict"), tl.sample("inline")])
    cases = {
        "another advisor": (log, MODELS["evict"]),
        "observation 0 lacks": (mixed_log, MODELS["inline"]),
        "observation 39 must be one of the legal .*, got 0": (
            load_without_warnings("evict"),
            lambda _: 0,
        ),
        "must be one number, got None": (make_log({"x": [1]}), lambda _: None),
        "Did you mean 'never'": (log, "nevr"),
        "no file my_policy.onnx": (log, "my_policy.onnx"),
        "The policy must be a function": (log, 3),
    }
    for message, (input_log, policy) in cases.items():
        with pytest.raises(tl.TensorLogError, match=message):
            input_log.with_policy(policy)


def test_directory_without_usable_model_raises_usage_error(tmp_path):
    with pytest.raises(tl.UsageError, match="Use the sibling directory saved_policy"):
        tl.load_policy(write_policy_directory(tmp_path / "saved_collect_policy", "exploring"))
    directory = write_policy_directory(tmp_path / "policy")
    with pytest.raises(tl.UsageError, match=r"Pass one of its files: policy/model\.tflite"):
        tl.load_policy(tmp_path)
    (directory / "output_spec.json").write_bytes(b"[3]")
    with pytest.raises(tl.UsageError, match=r"output_spec\.json is invalid"):
        tl.load_policy(directory)
    (directory / "model.tflite").rename(directory / "saved_model.pb")
    with pytest.raises(tl.UsageError, match="only a SavedModel"):
        tl.load_policy(directory)


def test_truncated_model_raises_usage_error(tmp_path):
    onnx = write_threshold_model(tmp_path / "m.onnx").read_bytes()
    for content in lzma.decompress(MODELS["inline"].read_bytes()), onnx:
        for size in 0, 7, 8, 100, len(content) // 2:
            (tmp_path / "cut").write_bytes(content[:size])
            with pytest.raises(tl.UsageError, match=r"cut (is neither|cannot be loaded)"):
                tl.load_policy(tmp_path / "cut")


def test_missing_extra_is_named_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(tl.MissingExtraError, match=r"tensorlog_nb\[litert\]"):
        tl.load_policy(MODELS["inline"])
