"""After a save and a load, every analysis has the same result, or the save raises."""

import multiprocessing
import pickle
from functools import cache
from itertools import count

import numpy as np
import pyarrow.parquet as parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlog_nb as tl

from ..logs import (
    DATA,
    encode_log,
    get_log_content,
    load_without_warnings,
    make_log,
    save_as_foreign_trace,
)

SUFFIXES = [".log", ".log.gz", ".parquet", ".npz", ".tfrecord", "partitioned"]
INLINER = {name: np.arange(6) for name in ("callee_users", "callsite_height", "cost_estimate")}
STORED = [
    path
    for path in sorted(DATA.glob("stored-*/*"))
    if path.name.startswith(("remarks.", "scores.")) and path.suffix != ".trail"
]
file_counter = count()


@cache
def make_source(name, directory):
    def load_corpus(**files):
        (root := directory / name).mkdir()
        for file, data in files.items():
            (root / f"{file}.log").write_bytes(data)
        return load_without_warnings(root)

    def encode_costs(last):
        return encode_log(INLINER, scores=[0, 0, 0, 0, 0, last])

    match name:
        case "evict":
            return load_without_warnings("evict-scored").where("id < 3 or score > 0")
        case "remarks":
            return load_without_warnings("inline").with_remarks(tl.sample("inline.opt.yaml"))
        case "summed":
            return load_without_warnings(encode_costs(5).replace(b"reward", b"delta_size"))
        case "project":
            return load_corpus(
                a=encode_costs(30), b=b"", c=encode_costs(12), d=encode_costs(7)[:-60]
            )
        case "functions":
            parts = [("f", 2), ("", 1), ("g", 0), ("", 3)]
            data = encode_log({"x": np.arange(6.0)}, scores=[1, 2, 3, None, 5, 6], contexts=parts)
            return load_corpus(a=data, b=data.replace(b'"f"', b'"h"'))
        case "training":
            log = make_log(INLINER, scores=[0.5] * 3 + [0.25] * 3, contexts=[("", 3)] * 2)
            save_as_foreign_trace(log.with_roles(better="higher"), directory / "trace")
            return load_without_warnings(directory / "trace")
        case "roles":
            log = make_log(
                {"legal": [[1, 0]] * 4, "x": [[1.5, 9]] * 4, "pick": [0, 1, 0, 0]}, scores=[1] * 4
            )
            log = log.with_roles(action="pick", mask="legal", better="higher")
            return log.with_column("added", [1, None, 3, 2**60])
        case "dump":
            return load_without_warnings(DATA / "tfdbg" / "full_health")
    return load_without_warnings(name)


SOURCES = ["evict", "remarks", "summed", "project", "functions", "training", "roles", "dump"]
SOURCES += ["bridge", "cut-in-tensor", "second-header", "empty-contexts", "no-decisions"]


@st.composite
def draw_view(draw, log):
    positions = st.integers(0, max(0, len(log) - 1))
    match draw(st.sampled_from(["whole", "slice", "picked", "context", "file"])):
        case "slice":
            return log[draw(st.slices(len(log)))]
        case "picked" if len(log):
            return log[draw(st.lists(positions, min_size=1, max_size=12))]
        case "context" if len(log.contexts):
            return log.contexts[draw(st.integers(0, len(log.contexts) - 1))]
        case "file":
            return log.files[draw(st.integers(0, len(log.files) - 1))]
    return log


def run_analyses(log, other):
    comparison = tl.compare(other, log)
    results = {
        "describe": {
            name: list(statistics.values()) for name, statistics in log.describe().items()
        },
        "contexts": [
            [record["context"], record["steps"], record.get("score")]
            for record in log.describe_contexts().to_records()
        ],
        "check": [
            (finding.kind, finding.severity, len(finding.observations)) for finding in log.check()
        ],
        "compare": [comparison.total_change, comparison.wins, comparison.ties, comparison.losses],
        "scoring": log.metadata.scoring,
    }
    # Sums of floats differ in their last bits with the size of a chunk, and NaN equals nothing.
    return {key: _round_floats(value) for key, value in results.items()}


def _round_floats(value):
    if isinstance(value, dict):
        return {key: _round_floats(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_round_floats, value))
    return f"{value:.9g}" if isinstance(value, float) else value


def save_and_load(log, suffix, directory):
    path = directory / f"{next(file_counter)}{suffix}"
    log.save(path, partition="size" if suffix == "partitioned" else None)
    return load_without_warnings(path)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round-trip")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", SOURCES)
@settings(max_examples=6)
@given(data=st.data())
def test_analysis_results_survive_round_trip(name, suffix, directory, data):
    full_log = make_source(name, directory)
    log = data.draw(draw_view(full_log))
    try:
        reloaded_log = save_and_load(log, suffix, directory)
    except tl.UsageError as error:
        # Only these two formats have limits, and each names the one that was met.
        limit = {".tfrecord": "cannot represent this log exactly", ".npz": "varies"}[suffix]
        assert limit in str(error) and name in ("bridge", "dump", "functions", "roles", "project")
        return
    if suffix == "partitioned":
        log = tl.compare(log, log).a
    assert run_analyses(reloaded_log, full_log) == run_analyses(log, full_log)
    assert [step.context for step in reloaded_log] == [step.context for step in log]


@pytest.mark.parametrize("suffix", SUFFIXES[:5])
def test_partial_context_has_no_cost_and_sorted_log_keeps_it(suffix, directory):
    log = make_log(INLINER, scores=[0, 0, 0, 0, 0, 3173])
    part = save_and_load(log[:3], suffix, directory)
    reversed_log = save_and_load(log[::-1], suffix, directory)
    assert part.describe_contexts().scores.tolist() == [None]
    assert reversed_log.describe_contexts().scores.tolist() == [3173]
    assert reversed_log["cost_estimate"].ravel().tolist() == [5, 4, 3, 2, 1, 0]
    assert tl.compare(log, part).wins == 0


def test_repeated_step_is_counted_once():
    log = load_without_warnings("evict-scored")
    repeated_episodes = log[np.arange(len(log)).repeat(2)].describe_contexts()
    assert repeated_episodes.scores.compressed().tolist() == [547, 548, 1026, 612, 408, 788]


@pytest.mark.parametrize("suffix", SUFFIXES[:5])
def test_project_in_one_file_keeps_modules(suffix, directory):
    project = make_source("project", directory).where("not missing(score)")
    reloaded_log = save_and_load(project, suffix, directory)
    assert reloaded_log.files.names == ["a.log", "c.log", "d.log"]
    assert len(reloaded_log.where('file == "c.log"')) == 6


def test_stream_stays_one_context(directory):
    assert len(save_and_load(load_without_warnings("bridge"), ".log", directory).contexts) == 1


@pytest.mark.parametrize("by", ["size", "file"])
def test_partitioned_parts_are_joined(by, directory, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.io.saving.PART_BYTES", 1)
    monkeypatch.setattr("tensorlog_nb.formats.llvm.indexing.SEGMENT_BYTES", 100_000)
    monkeypatch.setattr("tensorlog_nb.core.view.CHUNK_BYTES", 1)
    log = tl.load([tl.sample(), tl.sample("evict")])
    log.save(path := directory / f"parts-{by}", partition=by)
    assert len(list(path.rglob("*.parquet"))) > 2
    assert run_analyses(tl.load(path), log) == run_analyses(log, log)


def test_externally_filtered_table_has_no_final_costs(directory):
    load_without_warnings("evict-scored").save(path := directory / "filtered.parquet")
    parquet.write_table(parquet.read_table(path).slice(0, 100), path)
    reloaded_log = tl.load(path)
    assert len(reloaded_log) == 100 and reloaded_log.describe_contexts().scores.count() == 0
    assert "changed after it was saved" in repr(reloaded_log)


@pytest.mark.parametrize("suffix", [".log", ".tfrecord"])
def test_concatenated_logs_keep_their_metadata(suffix, directory):
    log = make_log(INLINER, scores=[0, 0, 0, 0, 0, 9])
    log[:2].save(first := directory / f"first{suffix}")
    log[3:].save(second := directory / f"second{suffix}")
    joined_log = load_without_warnings(first.read_bytes() + second.read_bytes())
    assert joined_log.describe_contexts().scores.tolist() == [None, 9] and not joined_log.problems


def test_truncation_between_observations_is_reported(directory):
    make_log(INLINER, scores=[0, 0, 0, 0, 0, 9])[1:].save(path := directory / "whole.log")
    truncated_log = load_without_warnings(path.read_bytes().partition(b'{"observation":4}')[0])
    assert "3 of the 5 observations" in str(truncated_log.problems[0])
    assert truncated_log.describe_contexts().scores.tolist() == [None]


def test_later_version_raises_and_corrupt_metadata_is_reported(directory):
    load_without_warnings("inline")[:3].save(path := directory / "versioned.log")
    with pytest.raises(tl.NotALogError, match="later release"):
        load_without_warnings(path.read_bytes().replace(b'"version":1', b'"version":2'))
    corrupt = load_without_warnings(path.read_bytes().replace(b'"lengths":[3]', b'"lengths":"3"'))
    assert len(corrupt) == 3 and "metadata is corrupt" in str(corrupt.problems[0])


@pytest.mark.parametrize("path", STORED, ids=lambda p: "/".join(p.parts[-2:]))
def test_files_of_earlier_releases_load(path):
    expected = load_without_warnings("inline").with_remarks(tl.sample("inline.opt.yaml"))[:5]
    if path.name.startswith("scores"):
        expected = load_without_warnings("missing-outcomes")
    reloaded_log = tl.load(path)
    assert get_log_content(reloaded_log) == get_log_content(expected)
    assert [(s.id, s.callee, s.inlined, s.location and s.location.line) for s in reloaded_log] == [
        (s.id, s.callee, s.inlined, s.location and s.location.line) for s in expected
    ]


def list_observations(log):
    return [(step.id, step.context, step["cost_estimate"].item()) for step in log]


def test_logs_observations_and_results_pickle():
    log = make_source.__wrapped__("remarks", None).with_column("twice", range(0, 130, 2))
    stream_log = load_without_warnings(tl.sample("inline").read_bytes())
    objects = [
        log,
        log[3],
        log[::-2],
        stream_log,
        load_without_warnings("bridge"),
        load_without_warnings("evict-trace"),
    ]
    objects += [log.check(), log.describe(), log.describe_contexts(), log.contexts, log.metadata]
    objects += [
        tl.compare(log, stream_log),
        log.vocab(5),
        log.source(),
        load_without_warnings("tfdbg").check(),
    ]
    for value in objects:
        assert repr(pickle.loads(pickle.dumps(value))) == repr(value)


@pytest.mark.slow
def test_log_is_sent_to_another_process():
    log = load_without_warnings(tl.sample("inline").read_bytes()).where("cost_estimate > 0")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(list_observations, [log]) == list_observations(log)


def test_parquet_keeps_tensors_of_several_varying_axes(tmp_path):
    shapes = [(2, 3, 4), (1, 5, 4), None, (3, 0, 4), (2, 1, 4)]
    tensors = [shape and np.arange(np.prod(shape), dtype=float).reshape(shape) for shape in shapes]
    with tl.Writer(tmp_path / "varying.log") as writer:
        for tensor in tensors:
            writer.observe({"step": 0, "x": tensor})
    tl.load(tmp_path / "varying.log").save(tmp_path / "varying.parquet")
    for step, tensor in zip(tl.load(tmp_path / "varying.parquet"), tensors, strict=True):
        assert "x" not in step if tensor is None else np.array_equal(step["x"], tensor)
