"""A trace has a direction only if it follows a known convention."""

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.formats.trace.reader import MESSAGES
from tensorlog_nb.storage.framing import iter_records

from ..logs import make_log, save_as_foreign_trace

INLINER = {name: np.arange(4) for name in ("callee_users", "callsite_height", "cost_estimate")}


def write_trace(path, columns, rewards):
    log = make_log(columns, scores=rewards, contexts=[("", 2)] * 2)
    if "action" in columns:
        log = log.with_column("module_name", ["a.o", "a.o", "b.o", "b.o"])
    save_as_foreign_trace(log.with_roles(better="higher"), path)
    return path


@pytest.mark.parametrize(
    ("columns", "rewards", "expected"),
    [
        (INLINER, [0.1, 0.1, -2, -2], "higher"),
        (INLINER, [0, 547, 0, 612], "lower"),
        (INLINER | {"action": [0, 1, 1, 0]}, [547, 547, 612, 612], "lower"),
        (INLINER, [547, 547, 612, 612], None),
        (INLINER, [0.9, 1, 0.45, 0.5], None),
        ({"x": range(4)}, [0.1, 0.1, 0.2, 0.2], None),
    ],
    ids=["training", "compiler_log", "imitation", "repeated_cost", "per_step", "unknown_producer"],
)
def test_direction_is_inferred_for_files_and_bundles(columns, rewards, expected, tmp_path):
    paths = [write_trace(tmp_path / name, columns, rewards) for name in ("shard-0", "shard-1")]
    assert tl.load(paths[0]).metadata.scoring.better == expected
    assert tl.load(paths).metadata.scoring.better == expected


def test_larger_size_in_imitation_trace_is_a_loss(tmp_path):
    columns = INLINER | {"action": [0, 1, 1, 0]}
    baseline = tl.load(write_trace(tmp_path / "baseline", columns, [100, 100, 50, 50]))
    comparison = tl.compare(baseline, write_trace(tmp_path / "new", columns, [162, 162, 50, 50]))
    assert (comparison.wins, comparison.ties, comparison.losses) == (0, 1, 1)
    assert baseline.contexts.names == ["a.o", "b.o"]
    assert baseline.metadata.roles["action"] == "action"


def test_cost_is_preserved_but_not_written_as_reward(tmp_path):
    make_log(INLINER, scores=[0, 0, 0, 547]).save(path := tmp_path / "costs.tfrecord")
    assert tl.load(path).scores.tolist() == [0, 0, 0, 547]
    ((payload, _),) = iter_records(path.read_bytes())
    entries = MESSAGES.SequenceExample.FromString(payload).feature_lists.entries
    (rewards,) = (entry.feature_list for entry in entries if entry.name == b"reward")
    steps = MESSAGES.FeatureList.FromString(rewards).steps
    assert [step.float_list.value[0] for step in steps] == [0] * 4
