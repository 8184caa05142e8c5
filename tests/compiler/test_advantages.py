"""Advantages, their dataset and the compile cache, checked against compiles from source."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.compiler import cache

from ..tools import get_html_text, run_tensorlog
from .replays import (
    FLAGS,
    HIGH_PRESSURE_SOURCE,
    SOURCE,
    get_actions,
    get_changes,
    invert_default,
    make_command,
    measure_size,
    measure_size_with,
    write_counting_compiler,
    write_file,
)
from .replays import log as log
from .replays import project_directory as project_directory


def test_each_change_equals_compile_with_that_action_inverted(log):
    size, advantages, expected = measure_size(), log.compute_advantages(), {}
    for index in range(len(log)):
        tl.capture(make_command(), policy=lambda o, i=index: invert_default(o) != (o.id == i))
        expected[index] = measure_size() - size
    assert get_changes(advantages) == expected
    best_entry = advantages[0]
    assert (
        best_entry.change == min(expected.values()) < 0
        and best_entry.other_action == 1 - best_entry.action
    )
    assert f"a.c:{best_entry.line}" in get_html_text(advantages)
    assert advantages.source("a.c").changes[best_entry.line] == best_entry.change
    assert pickle.loads(pickle.dumps(advantages)).to_records() == advantages.to_records()


def test_source_line_shows_best_change_of_its_decisions():
    write_file("a.c", SOURCE.replace(";\n  ", "; "))
    advantages = tl.capture(make_command(), policy=invert_default).compute_advantages()
    changes, source = [entry.change for entry in advantages], advantages.source("a.c")
    assert source.changes == {advantages[0].line: min(changes)} and min(changes) != sum(changes)
    assert f"{len(changes)} measured decisions on 1 line" in repr(source)


def test_default_decides_the_rest_in_both_compiles_without_own_policy(log):
    actions = get_actions(log)
    advantages = tl.load("a.log", trust=True)[1:2].compute_advantages()
    changed_size = measure_size_with([actions[0], 1 - actions[1]])
    assert get_changes(advantages) == {0: changed_size - measure_size_with(actions[:2])}
    assert "in both compiles" in get_html_text(advantages)


def test_budget_limits_compiles_and_extends_seeded_sample():
    count_compiles = write_counting_compiler()
    log = tl.capture(f"./cc {FLAGS}")
    count_compiles()
    small_sample = log.compute_advantages(2)
    # The front end and the replay that verifies the log each run once per module.
    assert (len(small_sample), count_compiles()) == (2, 2 + 2) and "seed 0" in repr(small_sample)
    large_sample = log.compute_advantages(3)
    assert (
        count_compiles() == 1
        and get_changes(small_sample).items() < get_changes(large_sample).items()
    )
    assert get_changes(log.compute_advantages(2, seed=1)).keys() != get_changes(small_sample).keys()
    for budget in 0, 1.5:
        with pytest.raises(tl.UsageError, match="budget must be an integer of at least 1"):
            log.compute_advantages(budget)


def test_cache_is_reused_until_header_or_compiler_changes():
    count_compiles = write_counting_compiler()
    write_file("a.h", "")
    write_file("a.c", '#include "a.h"\n' + SOURCE)
    log = tl.capture(f"./cc {FLAGS}", policy=invert_default)[:1]
    results = log.compute_advantages().to_records(), log.blame().to_records()
    count_compiles()
    assert (log.compute_advantages().to_records(), log.blame().to_records()) == results
    assert count_compiles() == 0
    for path in "a.h", "cc":
        write_file(path, Path(path).read_text() + "\n")
        assert log.compute_advantages().to_records() == results[0] and count_compiles() == 3
    for path in cache.CompileCache().directory.glob("??/*"):
        path.write_bytes(path.read_bytes()[:-3])
    assert log.compute_advantages().to_records() == results[0] and count_compiles() == 3
    write_file("a.h", "int added(void) { return 7; }")
    with pytest.raises(tl.CaptureError, match="Capture again"):
        log.compute_advantages()


def test_cache_entry_is_invalid_once_policy_returns_other_actions():
    state = {"action_after_change": 0}

    def decide(observation):
        if observation.id == 0:
            state["edge_count"] = observation["edge_count"].item()
        has_changed = observation["edge_count"].item() != state["edge_count"]
        return state["action_after_change"] * has_changed

    log = tl.capture(make_command(), policy=decide, score="size")[1:2]
    changes = []
    for state["action_after_change"] in 0, 1:
        changes.append(log.compute_advantages()[0].change)
        assert changes[-1] == log.what_if(0).total_change
    assert changes[0] != changes[1]


def test_unwritable_cache_does_not_fail_measurement(log, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("a.c").absolute()))
    assert len(log.compute_advantages(1)) == 1


def test_prune_deletes_least_recently_used_entries(monkeypatch):
    compile_cache = cache.CompileCache()
    for age, key in enumerate("abc"):
        compile_cache.store(key, bytes(1 << 20))
        os.utime(compile_cache.get_path(key), (0, 1000 - age))
    compile_cache.load("c")
    monkeypatch.setattr(cache, "MAX_BYTES", 2 << 20)
    compile_cache.prune()
    assert [key for key in "abc" if compile_cache.load(key)] == ["a", "c"]


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".tfrecord", ".log"])
def test_dataset_labels_survive_saving(log, suffix):
    advantages = log[::-2].compute_advantages()
    advantages.to_dataset().save(f"dataset{suffix}")
    dataset, entries = tl.load(f"dataset{suffix}"), sorted(advantages)
    labels = zip(
        *(get_actions(dataset, n) for n in ("edge_count", "best_action", "weight")), strict=True
    )
    edge_counts = get_actions(log[::-2], "edge_count")
    assert sorted(labels) == sorted(
        (edge_counts[e.index], e.action ^ (e.change < 0), abs(e.change)) for e in entries
    )


def test_blame_dataset_prefers_baseline_where_departure_costs(log):
    blame = log[:2].blame()
    expected = [entry.baseline if entry.change > 0 else entry.action for entry in sorted(blame)]
    assert get_actions(blame.to_dataset(), "best_action") == expected
    assert len(log[:1].blame(invert_default).to_dataset()) == 0


def test_eviction_advantage_equals_what_if():
    write_file("a.c", HIGH_PRESSURE_SOURCE)
    log = tl.capture(make_command(), "evict", policy="last-legal", score="size")
    for entry in log.compute_advantages(2):
        assert np.ravel(log[entry.index]["mask"])[entry.other_action]
        assert entry.change == log.what_if(entry.index).total_change
    with pytest.raises(tl.UsageError, match="no other action"):
        tl.capture(make_command(), "priority", policy="all-equal").compute_advantages()


def test_advantages_command_saves_dataset():
    log = tl.capture(make_command(), out="a.log")
    result = run_tensorlog(
        *["advantages", "a.log", "--trust", "--budget", "2", "--dataset", "d.npz", "--json"]
    )
    assert json.loads(result.stdout) == log.compute_advantages(2).to_records()
    assert len(tl.load("d.npz")["weight"]) == 2
