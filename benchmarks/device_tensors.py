"""Tensors on a GPU

`summary()`, display and `tl.diff` of CUDA tensors. Our times include the snapshot on the device.
The first call in a process also compiles a Triton kernel, or loads it from Triton's cache.
"""

import lovely_tensors
import torch

import tensorlog_nb as tl

from .measure import format_ms, format_peer_time, measure_medians, print_table

CASES = [
    ((4096, 4096), torch.bfloat16),
    ((8, 2048, 32_000), torch.bfloat16),
    ((16_000, 16_000), torch.float32),
]


def run(logs):
    if not torch.cuda.is_available():
        print("\nThis run had no CUDA device. See [Performance on a GPU](gpu-performance.md).")
        return
    columns = ["tensor", "`summary()`", "lovely-tensors", "display", "`tl.diff`"]
    rows = [measure_case(*case) for case in CASES]
    print_table(torch.cuda.get_device_name(), [*columns, "the formulas in PyTorch"], rows)


def measure_case(shape, dtype, device="cuda"):
    torch.manual_seed(0)
    reference = torch.randn(shape, dtype=dtype, device=device)
    other = reference + 0.01 * torch.randn_like(reference)
    # Each function reads its result on the host, so it waits for the device.
    summary, lovely, display, diff, formulas = measure_medians(
        lambda: repr(tl.tensor(reference).summary()),
        lambda: repr(lovely_tensors.lovely(reference)),
        lambda: tl.tensor(reference)._repr_mimebundle_(),
        lambda: tl.diff(reference, other).to_records(),
        lambda: compute_errors(reference, other),
        rounds=9,
    )
    title = f"{' × '.join(f'{length:,}' for length in shape)} {str(dtype).removeprefix('torch.')}"
    return (
        title,
        format_ms(summary),
        format_peer_time(lovely, summary),
        format_ms(display),
        format_ms(diff),
        format_peer_time(formulas, diff),
    )


def compute_errors(reference, other):
    """Return the statistics of `tl.diff`, computed in float32 with no handling of NaN."""
    first, second = reference.flatten().float(), other.flatten().float()
    errors, magnitudes, signal = (second - first).abs(), first.abs(), first @ first
    results = (
        errors.argmax(),
        (errors / magnitudes).argmax(),
        first @ second / (signal * (second @ second)).sqrt(),
        10 * (signal / (errors @ errors)).log10(),
        (errors > 1e-8 + 1e-5 * magnitudes).sum(),
    )
    return [result.item() for result in results]
