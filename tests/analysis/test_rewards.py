"""Saved traces contain ml-compiler-opt's training reward at every step."""

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.formats.trace.reader import MESSAGES
from tensorlog_nb.storage.framing import iter_records

from ..logs import get_log_content, load_without_warnings, make_log
from ..tools import run_tensorlog

INLINER = {"callee_users": [1] * 5, "callsite_height": [2] * 5, "cost_estimate": range(5)}


def make_run(*costs, names="fg"):
    contexts = [(names[0], 3), ("empty", 0), (names[1], 2)]
    return make_log(INLINER, scores=[0, 0, costs[0], 0, costs[1]], contexts=contexts)


def read_rewards(path):
    """Return each record's rewards, decoded by protobuf."""
    rewards = []
    for data, _ in iter_records(path.read_bytes()):
        entries = MESSAGES.SequenceExample.FromString(data).feature_lists.entries
        (steps,) = (entry.feature_list for entry in entries if entry.name == b"reward")
        rewards.append(
            [step.float_list.value[0] for step in MESSAGES.FeatureList.FromString(steps).steps]
        )
    return rewards


def compute_reward(cost, baseline):
    return np.float32(1 - (cost + 0.01) / (baseline + 0.01)).item()


def test_each_step_has_the_reward_of_its_context(tmp_path):
    log, baseline, path = make_run(90, 300), make_run(200, 100, names="gf"), tmp_path / "a.tfrecord"
    log.save(path, baseline=baseline)
    assert read_rewards(path) == [[compute_reward(90, 100)] * 3, [compute_reward(300, 200)] * 2]
    log[[0, 3]].save(path, baseline=baseline[:1])
    assert read_rewards(path) == [[compute_reward(90, 100)], [compute_reward(300, 200)]]
    assert log.scores.tolist() == [0, 0, 90, 0, 300]


@pytest.mark.parametrize("suffix", ["tfrecord", "log", "parquet"])
def test_saved_rewards_preserve_wins_and_losses(suffix, tmp_path):
    log, baseline = make_run(90, 200), make_run(100, 200)
    for name, source_log in ("a", baseline), ("b", log):
        source_log.save(tmp_path / f"{name}.{suffix}", baseline=baseline)
    comparison = tl.compare(tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}")
    assert (comparison.wins, comparison.ties, comparison.losses) == (1, 1, 0)
    assert comparison.b.metadata.scoring.better == "higher"
    assert comparison.b.describe_contexts().scores.tolist() == [compute_reward(90, 100), None, 0]


@pytest.mark.parametrize(
    ("baseline", "reason"),
    [
        (make_run(1, 2, names="fh"), "cost of 1 context is not known in both runs: g"),
        (make_run(1, None), "not known in both runs: g"),
        (make_log(INLINER), "baseline has no score"),
        (make_run(1, 2).with_roles(better="higher"), "requires final costs"),
    ],
)
def test_unknown_reward_raises(baseline, reason, tmp_path):
    with pytest.raises(tl.TensorLogError, match=reason):
        make_run(1, 2).save(tmp_path / "a.tfrecord", baseline=baseline)
    assert not list(tmp_path.iterdir())


def test_unscored_record_has_zero_reward_only_for_external_readers(tmp_path):
    log, path = load_without_warnings("inline"), tmp_path / "a.tfrecord"
    log.save(path)
    assert read_rewards(path) == [[0] * 65] and get_log_content(tl.load(path)) == get_log_content(
        log
    )
    contexts = [("f", 3), ("g", 2)]
    log = make_log(INLINER, scores=[None, None, None, 0, 7], contexts=contexts)
    log.save(path)
    # Training would maximize a cost, so it is not written as the reward.
    assert read_rewards(path) == [[0, 0, 0], [0, 0]]
    assert get_log_content(tl.load(path)) == get_log_content(log)


def test_save_command_takes_baseline_and_does_not_overwrite_it(tmp_path):
    make_run(90, 300).save(log := tmp_path / "a.log")
    make_run(100, 200).save(baseline := tmp_path / "b.log")
    run_tensorlog("save", log, tmp_path / "a.tfrecord", "--baseline", baseline, check=True)
    assert read_rewards(tmp_path / "a.tfrecord")[0] == [compute_reward(90, 100)] * 3
    assert "Cannot overwrite" in run_tensorlog("save", log, baseline, "--baseline", baseline).stderr
