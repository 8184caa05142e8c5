import ctypes
import gzip
import io
import os
import subprocess
import sys

import pytest

import tensorlog_nb as tl
from tensorlog_nb import log_reader

from ..logs import EDGE_CASES, SAMPLES, get_log_path, load_without_warnings

COMPLETE_LOGS = [
    name for name in SAMPLES + EDGE_CASES if name not in ("cut-in-tensor", "unknown-event")
]


def to_comparable(records):
    return [(c, n, [str(list(item)) for item in f], s and s[0]) for c, n, f, s in records]


def read_with_low_level_api(file):
    """Yield records with the low-level calls that existing scripts use."""
    specs, score_spec, _ = log_reader.read_header(file)
    context = None
    while event := file.readline():
        record = log_reader.read_one_observation(context, event, file, specs, score_spec)
        context = record[0]
        if record[1] is not None:
            yield record


@pytest.mark.parametrize("name", COMPLETE_LOGS)
def test_stream_matches_load(name):
    expected = [
        (item.context, item.id, [str(t.ravel().tolist()) for t in item.values()], item.score)
        for item in load_without_warnings(name)
    ]
    assert to_comparable(log_reader.read_stream(str(get_log_path(name)))) == expected
    assert (
        to_comparable(
            log_reader.read_stream(io.BytesIO(gzip.compress(get_log_path(name).read_bytes())))
        )
        == expected
    )
    if name != "zero-bytes":
        with get_log_path(name).open("rb") as file:
            assert to_comparable(read_with_low_level_api(file)) == expected


def test_pipe_with_missing_outcomes_is_read():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, get_log_path("missing-outcomes").read_bytes())
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb") as pipe:
        assert [record[3] for record in to_comparable(read_with_low_level_api(pipe))] == [
            0,
            None,
            5,
            None,
        ]


def test_tensor_spec_and_value_match_llvm_api():
    spec = log_reader.TensorSpec.from_dict(
        {"name": "x", "port": 1, "shape": [1, 2], "type": "int16_t"}
    )
    assert spec == log_reader.TensorSpec("x", 1, [1, 2], ctypes.c_int16)
    value = log_reader.read_tensor(io.BytesIO(b"\1\0\xff\xff"), spec)
    assert (value.spec(), len(value), value[1]) == (spec, 2, -1)
    with pytest.raises(IndexError):
        value[2]
    with pytest.raises(tl.TruncatedLogError, match="needs 4 bytes but 3 remain"):
        log_reader.read_tensor(io.BytesIO(b"abc"), spec)


@pytest.mark.parametrize("caller_takes_prefix", [True, False])
def test_bridge_stream_ends_cleanly(caller_takes_prefix):
    with tl.sample("bridge").open("rb") as file:
        messages, decoded_messages = log_reader.read_stream2(file), []
        while file.read(8 * caller_takes_prefix) is not None and (message := next(messages, None)):
            decoded_messages.append({item.spec().name: list(item) for item in message[2]})
    assert len(decoded_messages) == 40
    assert sum("split_cost" in item for item in decoded_messages) == 10
    assert max(max(item["node_ids"], default=0) for item in decoded_messages) > 2**53


def run_module(name):
    command = [sys.executable, "-m", "tensorlog_nb.log_reader", get_log_path(name)]
    return subprocess.run(command, capture_output=True, text=True)


def test_module_prints_llvm_text_format():
    assert run_module("empty-contexts").stdout.splitlines() == [
        *["context: b", "observation: 0", "x: 1", "y: 1.5,-1.0", "reward: 0.0"],
        *["observation: 1", "x: 2", "y: 2.5,-2.0", "reward: 7.0"],
        *["context: d", "observation: 0", "x: 3", "y: 3.5,-3.0", "reward: 9.0"],
    ]


def test_module_prints_complete_observations_before_truncation_error():
    result = run_module("cut-in-tensor")
    assert (result.returncode, result.stdout.count("observation: ")) == (4, 64)
    assert "Traceback" not in result.stderr and "64 observations before it" in result.stderr
