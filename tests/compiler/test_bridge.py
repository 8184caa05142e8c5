"""Serving ML-Compiler-Bridge's pipes: the compiler receives exactly the policy's values."""

import ctypes
import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.compiler.process.bridge import _encode_reply
from tensorlog_nb.storage.framing import frame_message

from ..logs import DATA

# Stands in for a compiler that uses the Bridge: it sends recorded messages and saves the replies.
COMPILER = """
import sys
stream, base = open(sys.argv[1], "rb"), sys.argv[2]
replies, out = open(base + ".in", "rb"), open(base + ".out", "wb", 0)
with open("replies", "wb") as saved:
    while prefix := stream.read(8):
        out.write(prefix + stream.read(int.from_bytes(prefix, "little")))
        saved.write(replies.read(int.from_bytes(replies.read(8), "little")))
"""


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def capture_stream(stream, policy, **options):
    return tl.capture_bridge([sys.executable, "-c", COMPILER, stream, "{base}"], policy, **options)


@pytest.mark.parametrize(
    ("stream", "first_replies"),
    [
        (tl.sample("bridge"), struct.pack("2i", 0, 2)),
        (DATA / "json.stream", b'{"out": 0}{"out": 2}'),
    ],
)
def test_bridge_is_served_in_bytes_and_json_mode(stream, first_replies):
    log = capture_stream(stream, lambda observation: len(observation["edges"]), out="kept")
    assert len(log) == 40 and Path("kept").read_bytes() == stream.read_bytes()
    assert Path("replies").read_bytes().startswith(first_replies)


@pytest.mark.parametrize(
    ("action", "struct_format", "values"),
    [
        (7, "i", [7]),
        (True, "i", [1]),
        (0.5, "f", [0.5]),
        ([1, 2.5], "2f", [1, 2.5]),
        (ctypes.c_double(1.25), "d", [1.25]),
        (np.float64(0.1), "d", [0.1]),
        ([ctypes.c_long(2**40), ctypes.c_long(-1)], "2q", [2**40, -1]),
        ((ctypes.c_long * 2)(3, 4), "2q", [3, 4]),
        (list(np.arange(4)), "4q", [0, 1, 2, 3]),
        ([np.int64(1), 2**62 + 1], "2q", [1, 2**62 + 1]),
        ([ctypes.c_double(0.1), 0.2], "2d", [0.1, 0.2]),
        ([np.int32(1), np.int64(2)], "2q", [1, 2]),
        ([np.uint64(1), 2**64 - 1], "2Q", [1, 2**64 - 1]),
        ([np.arange(2), np.arange(2)], "4q", [0, 1, 0, 1]),
        (np.array([1, 2], ">i2"), "2h", [1, 2]),
        ([], "", []),
    ],
)
def test_reply_dtype_is_never_narrowed(action, struct_format, values):
    assert _encode_reply(action, is_bytes_mode=True) == struct.pack(struct_format, *values)
    assert (
        np.array(json.loads(_encode_reply(action, is_bytes_mode=False))["out"], object)
        .ravel()
        .tolist()
        == values
    )


@pytest.mark.parametrize(
    "action",
    [2**31, 2**70, 1e300, 1e-300, [0.5, 2**24 + 1], [np.int8(1), 300], [np.int64(2**53 + 1), 0.5]],
)
def test_unrepresentable_reply_raises(action):
    with pytest.raises(tl.TensorLogError, match="is not representable"):
        _encode_reply(action, is_bytes_mode=True)


@pytest.mark.parametrize("action", [None, "one", [1, None], np.nan, [np.float32("inf")]])
def test_json_reply_must_be_finite_number(action):
    with pytest.raises(tl.TensorLogError, match=r"A reply must be a number|no NaN"):
        _encode_reply(action, is_bytes_mode=False)


def test_string_lists_load_as_text():
    lists = [[], ["add", "mul}", "é"], ["ret"], [""]]
    messages = (json.dumps({"names": names, "count": len(names)}).encode() for names in lists)
    Path("stream").write_bytes(b"".join(map(frame_message, messages)))
    received_messages = []

    def decode_strings(observation):
        return [row.tobytes().rstrip(b"\0").decode() for row in np.asarray(observation["names"])]

    log = capture_stream(
        "stream", lambda observation: received_messages.append(decode_strings(observation)) or 0
    )
    assert received_messages == lists == list(map(decode_strings, log)) and not log.problems
    assert log.features["names"].is_text and "mul}" in repr(log[1])
    log.save("saved.log")
    assert list(map(decode_strings, tl.load("saved.log"))) == lists
