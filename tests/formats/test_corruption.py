"""Truncated or corrupt input yields the intact data and a problem, or a clear error."""

import bz2
import gzip
import io
import lzma
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorlog_nb as tl
from tensorlog_nb import log_reader
from tensorlog_nb.formats.llvm import indexing, scanner

from ..logs import (
    encode_line,
    encode_log,
    get_log_content,
    get_log_path,
    load_without_warnings,
    make_spec,
)


def read_sequentially(data):
    """Return the sequential reader's result, as a reference for the vectorized scanner."""
    steps, problem = [], None
    try:
        for context, number, features, score in log_reader.read_stream(io.BytesIO(data)):
            values = b"".join(np.asarray(item).tobytes() for item in features)
            steps.append((context or "", number, values, score and np.asarray(score).tobytes()))
    except tl.DamagedLogError as error:
        problem = error.problem
    return steps, problem


def load_steps(data):
    try:
        log = load_without_warnings(data)
    except tl.DamagedLogError as error:
        return [], error.problem
    steps = [
        (
            item.context,
            item.id,
            b"".join(tensor.tobytes() for tensor in item.values()),
            None if item.score is None else item.score.tobytes(),
        )
        for item in log
    ]
    return steps, next(iter(log.problems), None)


@pytest.fixture(params=["one segment", "tiny segments"])
def _segments(request, monkeypatch):
    if request.param == "tiny segments":
        monkeypatch.setattr(indexing, "FIRST_SEGMENT_BYTES", 200)
        monkeypatch.setattr(indexing, "SEGMENT_BYTES", 200)
        monkeypatch.setattr(scanner, "BULK_RECORDS", 0)


@pytest.mark.parametrize("name", ["empty-contexts", "repeated-context", "odd-names"])
def test_truncation_at_any_byte_keeps_complete_observations(name):
    data = get_log_path(name).read_bytes()
    all_steps, _ = load_steps(data)
    ends, start = [], 0
    for _, number, values, _ in all_steps:
        start = data.index(encode_line(observation=number), start) + len(
            encode_line(observation=number)
        )
        ends.append(start + len(values) + 1)
    for size in range(len(data)):
        steps, problem = load_steps(data[:size])
        assert [step[:3] for step in steps] == [
            step[:3] for step in all_steps[: sum(end <= size for end in ends)]
        ]
        assert all(
            step[3] in (None, complete_step[3])
            for step, complete_step in zip(steps, all_steps, strict=False)
        )
        if size == 0 or data[size - 1 : size + 2] == b'\n{"':
            assert problem is None
        else:
            assert problem.truncated and problem.byte_offset < size
        assert (steps, problem) == read_sequentially(data[:size])


@pytest.mark.usefixtures("_segments")
@pytest.mark.parametrize("name", ["all-types", "repeated-context", "missing-outcomes"])
def test_readers_agree_on_random_corruption(name):
    data, generator = get_log_path(name).read_bytes(), random.Random(name)
    for _ in range(150):
        offset = generator.randrange(data.index(b"\n") + 1, len(data))
        inserted_bytes = generator.choice(
            [b"", b"\n", b"{", b"7", b" ", b"\0" * 9, generator.randbytes(3)]
        )
        corrupt = data[:offset] + inserted_bytes + data[offset + generator.choice([0, 1, 1, 30]) :]
        (steps, problem), (expected, other) = load_steps(corrupt), read_sequentially(corrupt)
        assert steps == expected
        assert (problem and (problem.byte_offset, problem.cause)) == (
            other and (other.byte_offset, other.cause)
        )


EVENT_LIKE_BYTES = [
    b'\n{"observation":1}\n',
    b'\n{"context":"x"}\n',
    b'{"outcome":0}\n',
    b"{{{{",
    b"\n",
    b"\0",
]


@given(
    payloads=st.lists(st.lists(st.sampled_from(EVENT_LIKE_BYTES)), min_size=1, max_size=60),
    width=st.integers(0, 48),
    separators=st.sampled_from([(",", ":"), (", ", ": "), (" , ", " :  ")]),
    segment_bytes=st.sampled_from([64, 333, 1 << 20]),
    choices=st.randoms(use_true_random=False),
)
def test_event_like_payloads_are_values(payloads, width, separators, segment_bytes, choices):
    values = np.array([list(b"".join(item).ljust(width)[:width]) for item in payloads], np.uint8)
    scores = [choices.choice([None, 1.5, 2.5]) for _ in payloads]
    split = choices.randint(0, len(payloads))
    contexts = [("a", split), ('{"context"', 0), ("\\é\n", len(payloads) - split)]
    data = encode_log({"x": values}, scores=scores, contexts=contexts, separators=separators)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexing, "FIRST_SEGMENT_BYTES", segment_bytes)
        patch.setattr(indexing, "SEGMENT_BYTES", segment_bytes)
        patch.setattr(scanner, "BULK_RECORDS", 0)
        log = tl.load(io.BytesIO(data), strict=True)
    assert get_log_content(log) == {
        "features": {"x": (values.dtype, values.shape, values.tobytes())},
        "scores": scores,
        "contexts": contexts,
    }


def test_ids_of_any_length_are_exact():
    ids = [10**power + step for power in range(19) for step in (-1, 0, 23)] + [2**63 - 1]
    data = encode_line(features=[make_spec("x", "uint8")]) + b"".join(
        encode_line(observation=n) + b"x\n" for n in ids
    )
    log = load_without_warnings(data)
    assert [item.id for item in log] == ids
    assert [(item.name, len(item)) for item in log.contexts] == [("", len(ids))]


def test_unmatched_outcome_is_reported():
    data = encode_log({"x": [1, 2, 3]}, scores=[1, 2, 3]).replace(b'"outcome":1', b'"outcome":7')
    log = load_without_warnings(data)
    assert log.scores.tolist() == [1, None]
    assert log.problems[0].cause == "outcome 7 does not follow observation 7"


@pytest.mark.parametrize(
    "features",
    [
        [make_spec("x", shape=[10**6, 10**6])],
        [make_spec("x", shape=[0, 10**18])],
        [make_spec("x", shape=[-1])],
        [make_spec("x", shape=[1.5])],
        [make_spec("x", shape=[1] * 100)],
        [make_spec("x", "bfloat16")],
        [make_spec(str(n), shape=[10**8]) for n in range(9)],
        [{"name": "x"}],
    ],
)
def test_invalid_header_raises_before_allocation(features):
    tracemalloc.start()
    with pytest.raises(tl.DamagedLogError, match="byte 0"):
        load_without_warnings(
            encode_line(features=features) + encode_line(observation=0) + b"\0" * 99
        )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


def test_deep_nesting_raises():
    with pytest.raises(tl.DamagedLogError):
        load_without_warnings(b'{"features":' + b"[" * 10**6 + b"\n")


def test_crlf_conversion_is_reported():
    with pytest.raises(tl.DamagedLogError, match="CR LF"):
        load_without_warnings(get_log_path("inline").read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress, bz2.compress])
def test_truncated_compressed_data_is_reported(compress):
    data = compress(get_log_path("evict").read_bytes())
    for size in 8, len(data) * 3 // 4, len(data) - 1:
        log = load_without_warnings(data[:size])
        assert "data ends early" in log.problems[0].cause
        if len(log):
            assert (
                get_log_content(log)["features"]
                == get_log_content(load_without_warnings("evict")[: len(log)])["features"]
            )
    assert len(log) == 352


def test_decompression_stops_at_limit(monkeypatch):
    monkeypatch.setattr("tensorlog_nb.storage.spool.MAX_SPOOL_BYTES", 500_000)
    log = load_without_warnings(gzip.compress(get_log_path("evict").read_bytes()))
    assert len(log) < 352
    assert "decompresses to more than the limit" in log.problems[0].cause


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"\x7fELF\2\1\1" + bytes(99), "an object file"),
        (b"context: main\nobservation: 0\n", "a text dump"),
        (gzip.compress(b"--- !Passed\n", mtime=0), "remarks"),
        (b"int main() {}\n", "is text"),
        (b'{"context":"f"}\n', "without its header"),
        (b'{"cells": []}', "JSON"),
        (bytes(range(256)), "it begins with"),
    ],
)
def test_load_reports_detected_type_of_unsupported_file(data, kind):
    with pytest.raises(tl.NotALogError, match=kind):
        load_without_warnings(data)


def test_missing_path_suggests_similar_name(tmp_path):
    (tmp_path / "inline.log").touch()
    with pytest.raises(FileNotFoundError, match=r"Did you mean .*inline\.log") as error:
        tl.load(tmp_path / "inlne.log")
    assert isinstance(error.value, tl.TensorLogError)
