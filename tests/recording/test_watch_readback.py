"""When the statistics of tl.watch are read back, and reach the file."""

import pytest
import torch

import tensorlog_nb as tl
from tensorlog_nb.recording.pytorch.buffer import DeviceBuffer

from .watch_helpers import (
    Norm,
    create_batches,
    create_model,
    get_column,
    get_first_nan,
    train,
)

pytestmark = pytest.mark.usefixtures("seeded_directory")


def test_step_that_cannot_be_read_back_is_skipped_data(monkeypatch):
    def raise_cuda_error(_):
        raise RuntimeError("CUDA error: device-side assert triggered")

    model, batches = create_model(), create_batches(3)
    with (
        pytest.warns(tl.TensorLogWarning, match="stopped recording"),
        tl.watch(model, "train.log") as watcher,
    ):
        train(model, batches[:2])
        monkeypatch.setattr(DeviceBuffer, "read_rows", raise_cuda_error)
        train(model, batches[2:])
    assert get_column(watcher.log, "step") == [0, 1, 1] and "head.grad.rms" in watcher.log[1]
    findings = watcher.log.check()
    assert "device-side assert" in findings.skipped[0].reason
    assert "Nothing serious" not in repr(findings)


@pytest.mark.parametrize("has_metrics", [False, True])
def test_nan_is_written_without_waiting_for_another_step(has_metrics):
    model = create_model(norm=Norm())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tl.watch(model, "train.log") as watcher:
        for step, batch in enumerate(create_batches(3, 2)):
            train(model, [batch], optimizer=optimizer)
            watcher.record_metrics(**{"rate": step} if has_metrics else {})
        watcher._session._log.wait()
        log = tl.load("train.log")
    assert get_first_nan(log) == ("forward", "norm", "div", 2) and "head.weight.rms" in log[2]
    assert get_column(log, "rate") == ([0, 1, 2] if has_metrics else [None] * 3)
    assert len(watcher.log) == 3


def test_update_and_metrics_after_reading_the_log_keep_their_step():
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tl.watch(model, "train.log", initial_step=5) as watcher:
        for batch in create_batches(2):
            model(batch).sum().backward()
            assert len(watcher.log)
            optimizer.step()
            watcher.record_metrics(rate=0.5)
    assert get_column(watcher.log, "step") == [5, 5, 6, 6]
    assert get_column(watcher.log, "rate") == [None, 0.5, None, 0.5]
