"""Training logs

Each `tl.watch` log repeats one recorded step of a 30-layer Llama with noise, at `interval=100`.
Each call on such a log is timed once, including loading. The browser's is the kernel's share, and
the executable's includes starting Python.
"""

from copy import replace
from functools import partial

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tensorlog_nb as tl
from tensorlog_nb.core.trail import Location, ObservationEvent
from tensorlog_nb.core.view import get_view
from tensorlog_nb.formats.llvm.syntax import LogHeader
from tensorlog_nb.recording.appending import LogAppender
from tensorlog_nb.recording.stacks import StackCache
from tensorlog_nb.recording.steps.log_files import get_own_path

from .interfaces import INTERFACE_COLUMNS, measure_interfaces
from .measure import format_ms, measure_medians, print_table

INTERVAL = 100
RANK_AND_STEP_COUNTS = (1, 100_000), (64, 500), (64, 5000)


def run(logs):
    directory = logs.temporary_directory
    step = record_step(directory / "step.log")
    print_table(
        "`tl.watch` logs",
        ["ranks", "steps", "size", *INTERFACE_COLUMNS],
        (_measure_watch_log(step, directory, *counts) for counts in RANK_AND_STEP_COUNTS),
    )
    print_table(
        "A `Writer` log whose shapes change at every step",
        ["", "2,000 steps", "20,000 steps", "ratio"],
        _measure_varying_shapes(directory),
    )


def record_step(path):
    """Return the view of a log of one training step."""
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        num_hidden_layers=30,
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(64, (1, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    with tl.watch(model, path, interval=INTERVAL) as watcher:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return get_view(watcher.log)


def write_watch_log(view, path, rank_count, step_count):
    """Write the file of each rank, repeating the statistics in `view`."""
    step_spec, loss_spec, *specs = view.features.values()
    observation = view[0]
    record = np.concatenate([observation.array(spec.name).view(np.float64) for spec in specs])
    is_float = np.array([spec.dtype.kind == "f" for spec in specs])
    rank_specs = [replace(step_spec, name="rank")] if rank_count > 1 else []
    short_header = LogHeader((step_spec, *rank_specs, loss_spec))
    sampled_header = LogHeader((*short_header.features, *specs))
    events, rng = [ObservationEvent(0, "", (Location("train.py", 1),))], np.random.default_rng(0)
    for rank in range(rank_count):
        details = replace(view.metadata.modules[0].details, rank=rank, world_size=rank_count)
        appender = LogAppender(get_own_path(path, rank, rank_count), details, StackCache())
        losses = 2.5 + 8 * np.exp(-np.arange(step_count) / 5000) + rng.normal(0, 0.05, step_count)
        for step, loss in enumerate(losses):
            buffers = [np.int64([step, rank][: 1 + len(rank_specs)]).tobytes(), loss.tobytes()]
            if step % INTERVAL:
                appender.append(short_header, {}, buffers, None, ())
            else:
                noisy = np.where(is_float, record * rng.uniform(0.8, 1.2, len(record)), record)
                appender.append(sampled_header, {}, [*buffers, noisy.tobytes()], None, events)
        appender.close()


def _measure_watch_log(view, directory, rank_count, step_count):
    path = directory / f"{rank_count}x{step_count}.log"
    write_watch_log(view, path, rank_count, step_count)
    size = sum(file.stat().st_size for file in directory.glob(f"{path.stem}.*"))
    return rank_count, f"{step_count:,}", f"{size / 1e6:.0f} MB", *measure_interfaces(path)


def _measure_varying_shapes(directory):
    def write_log(step_count):
        with tl.Writer(directory / f"{step_count}.log") as writer:
            for length in np.random.default_rng(0).integers(1, 512, step_count).tolist():
                writer.observe({"tokens": np.ones((2, length), np.float32), "loss": 0.5})

    def load_log(step_count):
        return tl.load(directory / f"{step_count}.log")

    calls = {"write": write_log, "load": load_log, "overview": lambda count: repr(load_log(count))}
    for name, call in calls.items():
        short, long = measure_medians(partial(call, 2000), partial(call, 20_000), rounds=3)
        yield name, format_ms(short), format_ms(long), f"{long / short:.1f}"
