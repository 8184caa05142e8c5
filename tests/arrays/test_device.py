"""GPU tensors have the same results as their host copies, without a copy to the host.

Without a GPU, CPU tensors take the same path, with the kernels in Triton's interpreter.
"""

import math
import pickle
import re

import numpy as np
import pytest
import torch

import tensorlog_nb as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

pytestmark = pytest.mark.usefixtures("kernel")


@pytest.fixture(autouse=True)
def copied_sizes(monkeypatch):
    """Keep even small tensors on their device, and return the size of each copy to NumPy."""
    monkeypatch.setattr("tensorlog_nb.arrays.adapters.torch.DEVICE_TYPES", {DEVICE})
    monkeypatch.setattr("tensorlog_nb.arrays.adapters.torch.MIN_DEVICE_ELEMENTS", 1000)
    monkeypatch.setattr("tensorlog_nb.arrays.device_array.MAX_HOST_ELEMENTS", 500)
    monkeypatch.setattr("tensorlog_nb.render.tensors.summary.SAMPLE_PER_COLUMN", 500)
    to_numpy, sizes = torch.Tensor.numpy, []

    def count_copy(tensor, **options):
        sizes.append(tensor.numel())
        return to_numpy(tensor, **options)

    monkeypatch.setattr(torch.Tensor, "numpy", count_copy)
    return sizes


def make_pair(array, dtype=torch.float32):
    """Return `array` as a tensor of `dtype` on the device, and the same values in NumPy."""
    tensor = torch.tensor(array, dtype=dtype, device=DEVICE)
    return tensor, np.array(tensor.float().tolist(), np.float16 if dtype == torch.float16 else "f4")


def round_digits(result):
    """Return `result` as text with 10 digits per float, since the order of summation differs."""
    return re.sub(r"\d\.\d{10,}(e.\d+)?", lambda match: f"{float(match[0]):.10g}", str(result))


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def make_faulty_noise(*shape):
    array = make_noise(*shape)
    array.flat[[700, 900, 1100, 1300, 1500]] = np.nan, np.inf, -np.inf, 500, 0
    return array


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (make_faulty_noise(2001), torch.bfloat16),
        (make_faulty_noise(2001), torch.float16),
        (1000 + make_noise(2001) / 1e4, torch.float32),
        (make_noise(2001) * 1e37, torch.float32),
        (np.full(2001, 0.1), torch.float32),
        (np.full(2001, np.nan), torch.float32),
    ],
    ids=["bfloat16", "float16", "narrow range", "huge", "constant", "NaN"],
)
def test_summary_matches_host(array, dtype, copied_sizes):
    tensor, host = make_pair(array, dtype)
    expected = tl.tensor(host).summary().to_dict()
    assert round_digits(tl.tensor(tensor).summary().to_dict()) == round_digits(expected)
    assert 0 < sum(copied_sizes) <= 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "array",
    [
        make_faulty_noise(16_001),
        make_faulty_noise(5, 8003) * (np.arange(8003) != 4000),
        make_faulty_noise(20, 3, 700),
        1.0 * (make_noise(5, 8003) > 0),
    ],
    ids=["line", "heat map", "sheet", "mask"],
)
def test_display_matches_host(array, copied_sizes):
    tensor, host = make_pair(array)
    on_device = tl.tensor(tensor)
    on_device.notes = ()
    expected = round_digits(tl.tensor(host)._repr_mimebundle_())
    assert round_digits(on_device._repr_mimebundle_()) == expected
    assert max(copied_sizes) <= 1 << 13


def test_snapshot_slices_and_converts_like_host(copied_sizes):
    tensor, host = make_pair(make_noise(40, 50), torch.bfloat16)
    snapshot = tl.tensor(tensor, dims="a b")
    tensor.zero_()
    assert snapshot[5:].T.shape == (50, 35) and snapshot[3, 4] == host[3, 4]
    assert sum(copied_sizes) == 1 and snapshot.original_type == "bfloat16"
    assert np.array_equal(snapshot[::-2, [1, 0]], host[::-2, [1, 0]])
    assert np.array_equal(snapshot.max("a"), host.max(0))
    assert np.array_equal(pickle.loads(pickle.dumps(snapshot)), host)
    with pytest.raises(tl.OutOfRangeError):
        snapshot[40]


@pytest.mark.parametrize("is_identical", [False, True])
def test_diff_matches_host(is_identical, copied_sizes, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.arrays.difference_kernel.BLOCKS_PER_PROGRAM", 2)
    monkeypatch.setattr("tensorlog_nb.arrays.difference_kernel.PROGRAM_ELEMENTS", 2048)
    reference, host_reference = make_pair(make_faulty_noise(7, 3001), torch.bfloat16)
    changed_values = host_reference.copy()
    if not is_identical:
        changed_values += 1e-3 * make_noise(7, 3001)[::-1]
        changed_values[5, 7], changed_values[6, -1] = np.nan, changed_values[6, -1] + 0.5
    other, host_other = make_pair(changed_values)
    result = tl.diff({"w": reference}, {"w": other}, rtol=1e-3)
    assert sum(copied_sizes) < 0.7 * math.prod(reference.shape)
    other.zero_()
    expected = tl.diff({"w": host_reference}, {"w": host_other}, rtol=1e-3)
    assert result.matches == is_identical
    assert round_digits(result.to_records()) == round_digits(expected.to_records())
    assert np.array_equal(result["w"].difference, expected["w"].difference, equal_nan=True)
