"""The log file of tl.watch: sampling, restarts, kills, interrupts and write errors."""

import contextlib
import errno
import os
import random
import signal
import threading
from pathlib import Path

import pytest
import torch

import tensorlog_nb as tl
from tensorlog_nb import log_reader
from tensorlog_nb.recording.output_file import RecordingFile

from .watch_helpers import (
    Norm,
    create_batches,
    create_model,
    get_column,
    get_first_nan,
    train,
    watch_training,
)

pytestmark = pytest.mark.usefixtures("seeded_directory")


def get_titles(log):
    return [finding.title for finding in log.check()]


def simulate_kill(model, batches, path="train.log", **options):
    """Leave the files as they are when the process dies after the last batch."""
    with tl.watch(model, path, **options) as watcher:
        train(model, batches)
        watcher._session._log.wait()
        contents = {file: file.read_bytes() for file in Path().glob(f"{path}*")}
    for file, data in contents.items():
        file.write_bytes(data)


def test_interval_writes_each_large_header_once():
    log = watch_training(create_model(), create_batches(40), interval=4)
    assert [row.id for row in log if "head.rms" in row] == list(range(0, 40, 4))
    assert get_column(log, "step") == list(range(40)) and None not in get_column(log, "loss")
    data = Path("train.log").read_bytes()
    assert data.count(b'"head.rms"') == 2
    assert len(list(log_reader.read_stream("train.log"))) == 40
    Path("corrupt.log").write_bytes(data.replace(b'{"features":0}', b'{"features":7}'))
    with pytest.raises(tl.DamagedLogError, match="header 7 is repeated before it is defined"):
        tl.load("corrupt.log", strict=True)


def test_killed_run_loses_at_most_the_last_step():
    simulate_kill(create_model(), create_batches(6))
    log = tl.load("train.log")
    assert len(log) == 5 and "The run did not finish" in get_titles(log)


@pytest.mark.parametrize("path", ["train.log", "train.log.gz"])
@pytest.mark.parametrize("interruption", ["none", "killed", "truncated", "no_trail"])
def test_resume_appends_to_the_log(path, interruption):
    model = create_model(norm=Norm())
    if interruption == "none":
        with tl.watch(model, path, resume=True, interval=2):
            train(model, create_batches(4))
    else:
        simulate_kill(model, create_batches(5 + (interruption == "truncated")), path, interval=2)
    if interruption == "truncated":
        os.truncate(path, Path(path).stat().st_size - 9)
    if interruption == "no_trail":
        Path(f"{path}.trail").unlink()
    with tl.watch(model, path, resume=True, initial_step=3, interval=2):
        train(model, create_batches(3, 2))
    log = tl.load(path, strict=True)
    assert get_column(log, "step") == [0, 1, 2, 3, 3, 4, 5]
    assert get_first_nan(log) == ("forward", "norm", "div", 5) and len(log.check()) == 1


def test_resume_rejects_a_log_of_another_recorder():
    with tl.Writer("train.log") as writer:
        writer.observe({"x": 1})
    with pytest.raises(tl.UsageError, match="Cannot resume"):
        watch_training(create_model(), [], resume=True)
    assert len(tl.load("train.log")) == 1


def test_restart_keeps_one_backup_of_a_killed_or_failed_run():
    watch_training(create_model(), create_batches(1))
    simulate_kill(create_model(), create_batches(3))
    assert not Path("train.log.bak").exists()
    watch_training(create_model(norm=Norm()), create_batches(4, 3))
    assert len(tl.load("train.log.bak")) == 2
    for _ in range(2):
        watch_training(create_model(), create_batches(1))
        assert get_first_nan(tl.load("train.log.bak")) == ("forward", "norm", "div", 3)
    assert len(list(Path().iterdir())) == 4


def test_full_disk_ends_the_recording_and_not_the_training(monkeypatch):
    class FullFile:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, name):
            return getattr(self.file, name)

        def write(self, data):
            self.file.write(data[:5])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, optimizer_steps = create_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    optimizer.register_step_post_hook(lambda *_: optimizer_steps.append(1))
    with tl.watch(model, "train.log") as watcher:
        train(model, create_batches(3), optimizer=optimizer)
        assert len(watcher.log) == 3
        file = watcher._session._log.open()._file
        monkeypatch.setattr(file, "_file", FullFile(file._file))
        with pytest.warns(
            tl.TensorLogWarning, match="stopped recording.*No space left"
        ) as recorded_warnings:
            train(model, create_batches(6), optimizer=optimizer)
    assert len(optimizer_steps) == 9 and len(recorded_warnings) == 1
    assert len(watcher.log) == 3 and get_titles(watcher.log) == ["The run did not finish"]


def test_observations_are_written_on_another_thread(monkeypatch):
    def append(file, data, append=RecordingFile.append):
        if b'{"observation"' in data:
            threads.add(threading.current_thread())
        append(file, data)

    threads = set()
    monkeypatch.setattr(RecordingFile, "append", append)
    watch_training(create_model(), create_batches(3))
    assert len(threads) == 1 and threading.current_thread() not in threads


def test_interrupt_between_entering_a_guard_and_its_block_restores_modes(monkeypatch):
    def enter_and_interrupt():
        torch._C.DisableTorchFunction().__enter__()
        raise KeyboardInterrupt

    with tl.watch(model := create_model(), "train.log"), monkeypatch.context() as patch:
        patch.setattr("tensorlog_nb.recording.pytorch.calls.no_function_modes", enter_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(model, create_batches(1))
        assert torch._C._is_torch_function_enabled()


# Python discards an interrupt that arrives in a callback of the garbage collector.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupt_at_any_time_keeps_finished_steps_and_restores_modes():
    model, batch, generator = create_model(), create_batches(1)[0], random.Random(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    previous_handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(30):
            finished_count = 0
            with contextlib.suppress(KeyboardInterrupt), tl.watch(model, "train.log"):
                signal.setitimer(signal.ITIMER_VIRTUAL, generator.uniform(0.004, 0.02))
                while finished_count < 1000:
                    model(batch).sum().backward()
                    optimizer.step()
                    finished_count += 1
            assert len(tl.load("train.log")) >= finished_count
            assert torch._C._is_torch_function_enabled()
            torch.set_grad_enabled(True)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


def test_stored_log_with_repeated_headers_opens():
    log = tl.load(Path(__file__).parents[1] / "data" / "watch-2" / "train.log.gz", strict=True)
    assert [row.id for row in log if "1.rms" in row] == [0, 2, 4, 6]
    assert get_first_nan(log) == ("forward", "1", "layer_norm", 7)
