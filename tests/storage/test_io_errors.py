"""Interrupts, full disks and deleted files, in every long operation."""

import gzip
import os
import resource
import signal
import threading
import time

import numpy as np
import pytest
from matplotlib import pyplot

import tensorlog_nb as tl
from tensorlog_nb.storage.content import FileContent

from ..logs import get_log_path, load_without_warnings, make_log, repeat_log_bytes

SUFFIXES = [".log", ".log.gz", ".parquet", ".csv", ".npz", ".tfrecord", ".html"]
SAVES = {
    suffix: lambda log, directory, s=suffix: log.save(directory / f"x{s}") for suffix in SUFFIXES
}
SAVES["partitioned"] = lambda log, directory: log.save(directory / "x", partition="size")
CALLS = {
    "overview": lambda log, _: log.check(),
    "describe": lambda log, _: log.describe(),
    "where": lambda log, _: log.where("progress > 0.5"),
    "rank": lambda log, _: log.rank_features(),
    "compare": lambda log, _: tl.compare(log, log),
    "vocab": lambda log, _: log.vocab(unique=True),
    "hist": lambda log, _: log.plot.hist("progress"),
    "to_numpy": lambda log, _: log.to_numpy(),
    "iter": lambda log, _: list(log),
    "browse": lambda log, _: log.browse(),
    **SAVES,
}
COPIES = 60


@pytest.fixture(scope="module")
def large_path(tmp_path_factory):
    (path := tmp_path_factory.mktemp("large") / "log").write_bytes(
        repeat_log_bytes("evict-scored", 9 << 20)
    )
    return path


@pytest.fixture
def corpus(large_path):
    yield tl.load([large_path] * COPIES)
    pyplot.close("all")


@pytest.mark.parametrize("name", ["load", *CALLS])
def test_interrupt_stops_work_and_leaves_no_file(
    name, corpus, large_path, tmp_path, monkeypatch, interruptible
):
    read, reads, threads = FileContent.read, [], threading.active_count()
    interrupt_lock = threading.Lock()

    def read_and_interrupt(*arguments):
        reads.append(None)
        if len(reads) > 4 and interrupt_lock.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        return read(*arguments)

    monkeypatch.setattr(FileContent, "read", read_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        CALLS.get(name, lambda *_: tl.load([large_path] * COPIES))(corpus, tmp_path)
    for thread in threading.enumerate()[threads:]:
        thread.join(5)
    assert len(reads) < 3 * COPIES and threading.active_count() <= threads
    assert not list(tmp_path.iterdir()) and len(corpus[:99].where("id >= 0")) == 99


@pytest.mark.parametrize("name", CALLS)
def test_deleted_file_raises_and_leaves_no_partial_output(name, large_path, tmp_path):
    os.link(large_path, tmp_path / "log")
    log = tl.load(tmp_path / "log")
    (tmp_path / "log").unlink()
    with pytest.raises(tl.LogChangedError, match="load it again"):
        CALLS[name](log, tmp_path)
    pyplot.close("all")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def full_disk():
    """Simulate a full disk. Python ignores SIGXFSZ, so a write past the limit raises."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def call_with_limit(call, max_file_size=3000):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, original_limits[1]))
        try:
            return call()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)

    return call_with_limit


@pytest.mark.parametrize("name", SAVES)
def test_full_disk_preserves_existing_file(name, tmp_path, full_disk):
    log, existing_path = load_without_warnings("evict-scored"), tmp_path / f"x{name}"
    load_without_warnings("priority").save(existing_path)
    original_bytes = existing_path.read_bytes()
    with pytest.raises(tl.TensorLogError, match="Cannot write"):
        full_disk(lambda: SAVES[name](log, tmp_path))
    assert (
        list(tmp_path.iterdir()) == [existing_path] and existing_path.read_bytes() == original_bytes
    )


def test_full_disk_preserves_existing_vocabulary(tmp_path, full_disk):
    log = make_log({"short": [1, 1], "long": [0.1, 0.7]})
    log.vocab(2).save(tmp_path)
    original_texts = {path: path.read_text() for path in tmp_path.iterdir()}
    with pytest.raises(tl.TensorLogError, match="Cannot write"):
        full_disk(lambda: log.vocab(500).save(tmp_path))
    assert {path: path.read_text() for path in tmp_path.iterdir()} == original_texts


def test_writer_on_full_disk_leaves_readable_log(tmp_path, full_disk):
    def write():
        with tl.Writer(tmp_path / "log") as writer:
            for _ in range(9):
                writer.observe({"x": np.ones(10_000)})

    with pytest.raises(tl.TensorLogError, match="Cannot write"):
        full_disk(write, max_file_size=300_000)
    assert len(load_without_warnings(tmp_path / "log")) == 3


@pytest.mark.parametrize("filling", [b"\0", b"\n", b" "])
@pytest.mark.parametrize(
    "start", [b"", get_log_path("inline").read_bytes()], ids=["alone", "after a log"]
)
def test_decompression_bomb_is_rejected_early(start, filling, tmp_path, monkeypatch):
    member = gzip.compress(filling * (64 << 20))
    (tmp_path / "bomb").write_bytes(gzip.compress(start) + member * 160)
    monkeypatch.setattr("tensorlog_nb.storage.spool.MAX_SPOOL_BYTES", 256 << 20)
    try:
        log = load_without_warnings(tmp_path / "bomb")
    except tl.TensorLogError as error:
        assert not start and "decompresses" not in str(error)
    else:
        assert len(log) == 65 * bool(start) and "decompresses" not in log.problems[0].cause
