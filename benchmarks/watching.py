"""Watching a training

The time that `tl.watch` adds to a training step on the CPU, beside `detect_anomaly` and the
`DebugUnderflowOverflow` of transformers. It includes entering and leaving the block, around ten
steps. [Performance on a GPU](gpu-performance.md) has the cost there.
"""

from contextlib import nullcontext

import torch
import transformers

import tensorlog_nb as tl

from .measure import format_ms, measure_medians, print_table
from .watching_gpu import debug_underflow_overflow

STEP_COUNT = 10


def run(logs):
    path = logs.temporary_directory / "watched.log"
    print_table(
        "A step of a two-layer Llama of width 256",
        [
            "tokens",
            "step",
            "`watch`",
            "`interval=100`",
            "`detect_anomaly`",
            "`DebugUnderflowOverflow`",
        ],
        (_measure_step(shape, path) for shape in ((4, 64), (8, 128))),
    )


def create_training(width, layer_count, batch_shape):
    """Return a Llama, and a function that trains it for a number of steps."""
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layer_count,
        num_attention_heads=4,
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(1024, batch_shape)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def train(step_count):
        for _ in range(step_count):
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()

    return model, train


def _measure_step(batch_shape, path):
    model, train = create_training(256, 2, batch_shape)

    def train_inside(create_context):
        def run_steps():
            with create_context():
                train(STEP_COUNT)

        return run_steps

    context_factories = [
        nullcontext,
        lambda: tl.watch(model, path),
        lambda: tl.watch(model, path, interval=100, initial_step=1),
        lambda: torch.autograd.set_detect_anomaly(True),
        lambda: debug_underflow_overflow(model),
    ]
    plain_time, *times = measure_medians(*map(train_inside, context_factories))
    overheads = (f"{time / plain_time - 1:+.0%}" for time in times)
    return "{} × {}".format(*batch_shape), format_ms(plain_time / STEP_COUNT), *overheads
