"""All kinds of source load alike, and a modified file is detected."""

import bz2
import gzip
import io
import lzma
import os
import threading

import numpy as np
import pytest

import tensorlog_nb as tl

from ..logs import (
    encode_log,
    get_log_content,
    get_log_path,
    load_without_warnings,
    repeat_log_bytes,
)

INLINE = get_log_path("inline").read_bytes()


@pytest.fixture
def large_path(tmp_path):
    path = tmp_path / "large.log"
    path.write_bytes(repeat_log_bytes("evict-scored", 20_000_000))
    return path


@pytest.mark.parametrize(
    "change",
    [gzip.compress, lzma.compress, bz2.compress, lambda data: b"\xef\xbb\xbf" + data + b"\n"],
)
def test_format_is_detected_from_content(tmp_path, change):
    (tmp_path / "log.txt").write_bytes(change(INLINE))
    assert get_log_content(tl.load(tmp_path / "log.txt")) == get_log_content(
        load_without_warnings("inline")
    )


def test_file_object_is_read_from_current_position_and_left_open():
    file = io.BytesIO(b"junk" + INLINE)
    file.seek(4)
    log = tl.load(file)
    assert not file.closed
    file.close()
    assert get_log_content(log) == get_log_content(load_without_warnings("inline"))


def test_text_mode_file_raises():
    with get_log_path("inline").open() as file, pytest.raises(tl.TensorLogError, match='"rb"'):
        tl.load(file)


def test_fifo_with_single_byte_writes_is_read(tmp_path):
    def write_bytewise():
        with (tmp_path / "pipe").open("wb", buffering=0) as pipe:
            for byte in gzip.compress(INLINE):
                pipe.write(bytes([byte]))

    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=write_bytewise).start()
    assert get_log_content(tl.load(tmp_path / "pipe")) == get_log_content(
        load_without_warnings("inline")
    )


@pytest.mark.parametrize("name", ["all-types", "evict-scored", "inline", "priority"])
def test_large_file_equals_its_repeated_parts(tmp_path, name):
    (tmp_path / "log").write_bytes(repeat_log_bytes(name, 20_000_000))
    full_content = get_log_content(tl.load(tmp_path / "log"))
    part = get_log_content(load_without_warnings(name))
    times = len(full_content["contexts"]) // len(part["contexts"])
    assert full_content["contexts"] == part["contexts"] * times
    assert full_content["scores"] == (part["scores"] and part["scores"] * times)
    for feature, (_, _, data) in part["features"].items():
        assert full_content["features"][feature][2] == data * times


def test_records_larger_than_a_segment_are_read(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (3, 5_000_000), np.uint8)
    (tmp_path / "log").write_bytes(encode_log({"x": values}, scores=[1, None, 3]))
    log = tl.load(tmp_path / "log")
    assert np.array_equal(log["x"], values)
    assert log.scores.tolist() == [1, None, 3]


def flip_one_byte(path):
    data, times = bytearray(path.read_bytes()), path.stat()
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(repeat_log_bytes("evict", 30_000_000)),
        lambda path: path.unlink(),
        flip_one_byte,
    ],
)
def test_rewritten_file_raises_and_existing_arrays_stay_valid(large_path, change):
    log = tl.load(large_path)
    tensor, observation = log["mask"], log[-1]
    total = tensor.sum()
    change(large_path)
    assert tensor.sum() == total and observation.score == 788
    with pytest.raises(tl.LogChangedError, match=r"the file changed.*; load it again"):
        log.to_numpy()
    assert "load it again" in log._repr_html_()


def test_small_log_is_readable_after_file_is_truncated(tmp_path):
    (tmp_path / "log").write_bytes(INLINE)
    log = tl.load(tmp_path / "log")
    (tmp_path / "log").write_bytes(b"")
    assert get_log_content(log) == get_log_content(load_without_warnings("inline"))


def test_grown_file_stays_readable_after_chdir(large_path, monkeypatch):
    original_content = get_log_content(tl.load(large_path))
    monkeypatch.chdir(large_path.parent)
    log = tl.load(large_path.name)
    monkeypatch.chdir("/")
    with large_path.open("ab") as file:
        file.write(b'{"context":"more"}\n{"obs')
    assert get_log_content(log) == original_content
