"""A capture replaces only a log, atomically, and never one that is newer."""

import gzip
from pathlib import Path

import pytest

import tensorlog_nb as tl
from tensorlog_nb.io.loading import open_view
from tensorlog_nb.io.refresh import refresh_view

from .compilers import SMALL_SOURCE, write_source_and_command
from .compilers import scratch_directory as scratch_directory


def load_actions(path):
    return tl.load(path, strict=True)["inlining_decision"].ravel().tolist()


@pytest.mark.parametrize("failing_step", [0, 2])
def test_failed_capture_keeps_existing_log(failing_step):
    command = write_source_and_command(SMALL_SOURCE, "-Oz")
    tl.capture(command, policy="always", out="a.log")
    original_bytes = Path("a.log").read_bytes(), Path("a.log.trail").read_bytes()
    with pytest.raises(ZeroDivisionError) as error:
        tl.capture(
            command, policy=lambda observation: 0 / (observation.id - failing_step), out="a.log"
        )
    with pytest.raises(ZeroDivisionError):
        tl.capture(command, score=lambda path: 1 / 0, out="a.log")
    assert original_bytes == (Path("a.log").read_bytes(), Path("a.log.trail").read_bytes())
    if failing_step:
        partial_log = tl.load(error.value.__notes__[0].split()[-1].removesuffix("."))
        assert len(partial_log) == 2 and partial_log.metadata.whole is False
    tl.capture(command, policy="never", out="a.log")
    assert load_actions("a.log") == [0, 0, 0] and tl.load("a.log")[0].callee == "square"


@pytest.mark.parametrize(
    "data", [b"INFO epoch 1\n", b'{"features":[{"type":"Point"}]}\n', gzip.compress(b"notes")]
)
def test_capture_does_not_overwrite_other_files(data):
    Path("a.log").write_bytes(data)
    for out in "a.log", "small.c", "small.o", ".", "absent/a.log", "a.parquet":
        with pytest.raises(
            tl.TensorLogError, match=r"not a tensor log|output of|Cannot write|LLVM"
        ):
            tl.capture(write_source_and_command(SMALL_SOURCE, "-Oz"), out=out)
    assert Path("a.log").read_bytes() == data and not Path("small.o").exists()


@pytest.mark.parametrize("has_existing_log", [False, True])
def test_paused_run_cannot_overwrite_newer_log(has_existing_log):
    command = write_source_and_command(SMALL_SOURCE, "-Oz")
    if has_existing_log:
        tl.capture(command, out="a.log")
    paused_run = tl.step_through(command, out="a.log")
    paused_run.decide(True)
    tl.capture(command, policy="never", out="a.log")
    with pytest.raises(tl.TensorLogError, match="replaced"):
        paused_run.finish("always")
    assert load_actions("a.log") == [0, 0, 0] and paused_run.log["inlining_decision"].all()


def test_newer_run_replaces_log_of_older_run():
    old_run = tl.step_through(write_source_and_command(SMALL_SOURCE, "-Oz"), out="a.log")
    old_run.decide(True)
    new_run = tl.step_through(write_source_and_command(SMALL_SOURCE, "-Oz"), out="a.log")
    old_run.finish("always")
    new_run.finish("never")
    assert load_actions("a.log") == [0, 0, 0]


def test_out_supports_compression_suffix_and_device(scratch_directory):
    for _ in range(2):
        tl.capture(write_source_and_command(SMALL_SOURCE, "-Oz"), policy="never", out="a.log.gz")
    assert gzip.decompress(Path("a.log.gz").read_bytes()).startswith(b'{"features"')
    assert tl.load("a.log.gz")[0].callee == "square"
    assert len(tl.capture(write_source_and_command(SMALL_SOURCE, "-Oz"), out="/dev/null")) == 3
    assert not list(scratch_directory.iterdir())


@pytest.mark.parametrize("score", [None, "size"])
def test_growing_capture_can_be_followed_to_completion(score):
    with tl.step_through(
        write_source_and_command(SMALL_SOURCE, "-Oz"), out="a.log", score=score
    ) as run:
        run.decide(False)
        followed_view = open_view("a.log", strict=True)
        run.decide(False)
        followed_view = refresh_view(followed_view).view
        assert len(followed_view) == 2 and followed_view.metadata.whole is False
        run.decide(False)
    followed_view, is_new_run = refresh_view(followed_view)
    assert len(followed_view) == 3 and followed_view.metadata.whole and not is_new_run
    assert (followed_view.scores is None) == (score is None) and followed_view[0].callee == "square"
