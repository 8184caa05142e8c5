"""The time and memory that `tl.watch` adds to a training step on a GPU.

`python -m benchmarks.watching_gpu [MODEL ...] [--modes MODE ...]` prints the table. The steps use
bfloat16 autocast and fused AdamW, and the loop never waits for the GPU. A time is the median of
five rounds of steps, after a warm-up. The time at `interval=100` is the weighted mean of one
sampled step and 99 others.
"""

import argparse
import fcntl
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
import torchvision
import transformers
from transformers.debug_utils import DebugUnderflowOverflow

import tensorlog_nb as tl

MODES = "eager", "default", "reduce-overhead"
COLUMNS = ["model", "mode", "step", "`watch`", "`interval=100`", "peak memory"]
COLUMNS += ["`detect_anomaly`", "`DebugUnderflowOverflow`"]
WARM_UP_STEP_COUNT, ROUND_COUNT, ROUND_SECONDS = 4, 5, 0.3
BARRIER_TIMEOUT_SECONDS = 1200


def create_language_model(model, batch_size, length):
    # Without it, GPT-2 logs a warning, which breaks the graph.
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(model.config.vocab_size, (batch_size, length))
    return model, lambda module: module(input_ids=tokens, labels=tokens, use_cache=False).loss


def create_gpt2():
    return create_language_model(transformers.GPT2LMHeadModel(transformers.GPT2Config()), 16, 1024)


def create_llama():
    config = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=16, num_attention_heads=16
    )
    return create_language_model(transformers.LlamaForCausalLM(config), 4, 2048)


def create_resnet50():
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    images = torch.randn(128, 3, 224, 224).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (128,))
    return model, lambda module: torch.nn.functional.cross_entropy(module(images), labels)


MODEL_FACTORIES = {"GPT-2": create_gpt2, "Llama": create_llama, "ResNet-50": create_resnet50}


def create_training(name, mode):
    """Return the model, and a function that runs one training step."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, compute_loss = MODEL_FACTORIES[name]()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if mode != "eager":
        model = torch.compile(model, mode=mode, fullgraph=True)

    def run_step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = compute_loss(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, run_step


@contextmanager
def watch_model(model, **options):
    with tempfile.TemporaryDirectory() as directory:
        with tl.watch(model, Path(directory) / "train.log", **options) as watcher:
            yield
        # A recording that had stopped would be fast.
        assert len(watcher.log) >= WARM_UP_STEP_COUNT + 2 * ROUND_COUNT


@contextmanager
def debug_underflow_overflow(model):
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


OBSERVERS = {
    "plain": nullcontext,
    "sampled": watch_model,
    "unsampled": lambda model: watch_model(model, interval=10_000, initial_step=1),
    "detect_anomaly": lambda _: torch.autograd.set_detect_anomaly(True),
    "debug_underflow_overflow": debug_underflow_overflow,
}


def measure_seconds_per_step(run_step, step_count):
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    for _ in range(step_count):
        run_step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start_time) / step_count


def measure_steps(run_step):
    """Return the seconds per step, and the peak of allocated memory."""
    measure_seconds_per_step(run_step, WARM_UP_STEP_COUNT - 1)
    torch.cuda.reset_peak_memory_stats()
    step_count = 2 + int(ROUND_SECONDS / measure_seconds_per_step(run_step, 1))
    durations = [measure_seconds_per_step(run_step, step_count) for _ in range(ROUND_COUNT)]
    return statistics.median(durations), torch.cuda.max_memory_allocated()


def wait_for_gpu(barrier, lock_path):
    """Wait until all processes have compiled, and then lock the GPU until this one exits."""
    barrier.wait(BARRIER_TIMEOUT_SECONDS)
    fcntl.flock(os.open(lock_path, os.O_CREAT), fcntl.LOCK_EX)


def measure_observers(name, mode, observers, acquire_gpu):
    """Return the result of `measure_steps` for each observer. Runs in a process of its own."""
    model, run_step = create_training(name, mode)
    if mode == "eager":
        acquire_gpu()
    else:
        torch._functorch.config.force_non_lazy_backward_lowering = True
        acquire_once = cache(acquire_gpu)
        torch._dynamo.on_compile_end(lambda _: acquire_once())
    results = {}
    for observer in observers:
        with OBSERVERS[observer](model):
            results[observer] = measure_steps(run_step)
    return results


def measure_mode(names, mode):
    """Return the results by model and observer. Compiling dominates, so it runs in parallel."""
    groups = [list(OBSERVERS)] if mode == "eager" else [["plain"], ["sampled"], ["unsampled"]]
    jobs, context = list(product(names, groups)), multiprocessing.get_context("spawn")
    with (
        context.Manager() as manager,
        tempfile.NamedTemporaryFile() as lock_file,
        ProcessPoolExecutor(len(jobs), context, max_tasks_per_child=1) as pool,
    ):
        acquire_gpu = partial(wait_for_gpu, manager.Barrier(len(jobs)), lock_file.name)
        futures = [pool.submit(measure_observers, n, mode, g, acquire_gpu) for n, g in jobs]
        results = {name: {} for name in names}
        for (name, _), future in zip(jobs, futures, strict=True):
            results[name] |= future.result()
        return results


def format_row(name, mode, results):
    times = {observer: seconds for observer, (seconds, _) in results.items()}
    plain_time = times["plain"]
    ratios = [
        times["sampled"] / plain_time,
        (times["sampled"] + 99 * times["unsampled"]) / 100 / plain_time,
        results["sampled"][1] / results["plain"][1],
        *(seconds / plain_time for seconds in list(times.values())[3:]),
    ]
    cells = [name, mode, f"{plain_time * 1000:.1f} ms", *(f"{r - 1:+.1%}" for r in ratios)]
    return f"| {' | '.join(cells + [''] * (len(COLUMNS) - len(cells)))} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.watching_gpu")
    parser.add_argument("models", nargs="*", default=list(MODEL_FACTORIES), metavar="MODEL")
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}")
    for mode in options.modes:
        for name, results in measure_mode(options.models, mode).items():
            print(format_row(name, mode, results), flush=True)


if __name__ == "__main__":
    main()
