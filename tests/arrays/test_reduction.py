"""The Triton kernels and the plain PyTorch reductions, against NumPy."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorlog_nb.arrays import reduction
from tensorlog_nb.recording.pytorch import reducers
from tensorlog_nb.recording.pytorch.buffer import DeviceBuffer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_expected_row(tensor, *, is_exact=False):
    values = tensor.cpu().double().numpy().ravel()
    finite = values[np.isfinite(values)]
    signs = [(finite < 0).sum(), (finite == 0).sum()] if is_exact else [0, 0]
    counts = [np.isnan(values).sum(), np.isposinf(values).sum(), np.isneginf(values).sum()]
    bounds = [finite.min(initial=math.inf), finite.max(initial=-math.inf)]
    return [*bounds, finite.sum(), finite @ finite, *counts, *signs, values.size]


def assert_row_equal(row, expected, tolerance=1e-6):
    assert [*row[:2], *row[4:]] == [*expected[:2], *expected[4:]]
    assert list(row[2:4]) == pytest.approx(expected[2:4], rel=tolerance, abs=0)


def create_values(dtype, length, scale=1.0, special_values=()):
    values = (torch.randn(length, generator=torch.Generator().manual_seed(0)) + 0.5) * scale
    values[: len(special_values)] = torch.tensor(special_values)
    return values.to(DEVICE, dtype)


CASES = {
    "one_element": (torch.float32, 1),
    "partial_tile": (torch.float32, 9001),
    "float16": (torch.float16, 8192),
    "bfloat16": (torch.bfloat16, 4100),
    "float64": (torch.float64, 700, 1e30),
    "int64": (torch.int64, 700, 1e9),
    "zeros": (torch.float32, 4096, 0.0),
    "squares_overflow": (torch.float32, 4100, 1e30),
    "squares_underflow": (torch.bfloat16, 4100, 1e-30),
    "non_finite": (torch.float16, 8200, 1.0, (math.nan, math.inf, -math.inf, -math.inf, 0.0)),
    "only_nan": (torch.float32, 1, 1.0, (math.nan,)),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_kernel_and_plain_reduction_equal_numpy(kernel, case, is_exact):
    values, rows = create_values(*CASES[case]), reduction.create_rows(2, DEVICE)
    kernel.reduce_into(values, rows, 0, is_exact=is_exact)
    reduction.reduce_into(values, rows, 1, is_exact=is_exact)
    for row in rows.tolist():
        expected = compute_expected_row(values, is_exact=is_exact)
        assert_row_equal(row, expected, 1e-12 if is_exact else 1e-6)
    assert_row_equal(reduction.compute_cpu_row(values.cpu()), compute_expected_row(values), 1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", reduction.FAST_DTYPES)
def test_batch_reduction_writes_each_tensor_to_its_row(kernel, dtype):
    tensors = [create_values(dtype, length) for length in (3, 70_000, 4096)]
    tensors[1][-1] = math.inf
    batch = kernel.BatchReduction(tensors, [3, 0, 1])
    for batch_tensors in [torch.zeros_like(tensor) for tensor in tensors], tensors:
        rows = reduction.create_rows(5, DEVICE)
        batch.reduce_into(np.array([batch_tensors[i].data_ptr() for i in (1, 2, 0, 0)]), rows, 1)
    for index, tensor in zip([4, 1, 2], tensors, strict=True):
        assert_row_equal(rows[index].tolist(), compute_expected_row(tensor))
    assert torch.equal(rows[[0, 3]], reduction.create_rows(2, DEVICE))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_cached_batch_plan_reads_each_list_of_tensors(kernel, monkeypatch):
    monkeypatch.setattr(reducers, "get_reducer", lambda _: kernel)
    plans, lists = reducers.BatchPlanCache(), []
    for scale, offset in (1.0, 0), (2.0, 0), (3.0, 1):
        values, halves = (create_values(t, 64, scale) for t in (torch.float32, torch.float16))
        lists.append([values[offset:][:32], halves.view(8, 8).T, values[::2], values.double()])
    lists.append([values, values.to_sparse()])
    for tensors in lists:
        buffer = DeviceBuffer()
        slots, errors = buffer.add_batch(tensors, plans)
        buffer.start_readback()
        assert not errors
        for slot, tensor in zip(slots, tensors, strict=True):
            assert_row_equal(
                buffer.read_rows()[slot], compute_expected_row(tensor.to_dense()), 1e-5
            )
    remaining = [plans.get_plan(tensors)[0].remaining_indices for tensors in lists]
    assert remaining == [[2, 3], [2, 3], [0, 2, 3], [1]] and remaining[0] is remaining[1]


def test_long_tensor_is_accumulated_accurately():
    values = torch.full((20_000_000,), 0.1)
    assert_row_equal(reduction.compute_cpu_row(values), compute_expected_row(values), 1e-4)


@pytest.mark.slow
def test_kernels_compile_for_a_gpu_with_vectorized_loads():
    """The interpreter accepts code that the compiler rejects."""
    command = [sys.executable, "-m", f"{__package__}.compile_kernels"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)
    assert [b".v4." in line for line in output.splitlines()] == [True, False, True, True]
