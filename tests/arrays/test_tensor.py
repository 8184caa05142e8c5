import math
import pickle
import statistics
import tracemalloc
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view

from ..tools import get_html_text

REAL = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes()


@given(arrays.basic_indices((3, 4, 5), allow_newaxis=True))
def test_slicing_matches_numpy_and_keeps_indices(key):
    array = np.arange(60).reshape(3, 4, 5)
    result = tl.tensor(array)[key]
    assert np.array_equal(result, array[key])
    if isinstance(result, tl.Tensor):
        assert tuple(len(axis.indices) for axis in result.axes) == array[key].shape


def test_tensor_supports_numpy_operations():
    array = np.array([[1.0, -2.0], [3.0, 4.0]])
    tensor = tl.tensor(array, "w")
    assert np.asarray(tensor) is tensor.to_numpy()
    assert isinstance(1 + tensor @ tensor, tl.Tensor)
    assert (tensor > 0).sum() == 3
    assert np.concatenate([tensor, array]).shape == (4, 2)
    assert np.median(tensor) == 2
    assert tensor[tensor < 0].tolist() == [-2]
    assert tensor[1, ::-1].name == "w[1, ::-1]"
    assert f"{tl.tensor([2.5]):.2f}" == "2.50"
    assert int(tl.tensor([2**63 - 1])) == 2**63 - 1


@given(arrays.arrays(REAL, arrays.array_shapes(min_dims=0, min_side=0)))
def test_summary_matches_exact_arithmetic(array):
    summary = tl.tensor(array).summary()
    values = array.ravel().tolist()
    finite = [Fraction(value) for value in values if math.isfinite(value)]
    assert summary.nan == sum(map(math.isnan, values))
    assert (summary.negative_inf, summary.positive_inf) == (
        values.count(-math.inf),
        values.count(math.inf),
    )
    assert (summary.negative, summary.zero) == (sum(value < 0 for value in finite), finite.count(0))
    if not finite:
        assert summary.min is summary.mean is summary.std is None
        return
    assert (summary.min.item(), summary.max.item()) == (min(finite), max(finite))
    magnitude = float(max(map(abs, finite)))
    assert summary.mean == pytest.approx(
        float(statistics.mean(finite)), rel=1e-9, abs=magnitude * 1e-14
    )
    assert summary.std == pytest.approx(statistics.pstdev(finite), rel=1e-6, abs=1e-320)


@given(st.sampled_from([2**60, -(2**62), 2**63 - 100, 2**52 - 50, 2**53 - 50]))
def test_close_64_bit_integers_have_exact_std(base):
    assert tl.tensor(base + np.arange(100)).summary().std == pytest.approx(np.arange(100).std())


def test_summary_uses_bounded_memory():
    array = np.broadcast_to(np.float32([1, np.nan, 3, 4]), (5, 1_000_000, 4))
    tracemalloc.start()
    summary = tl.tensor(array).summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary.nan, summary.mean) == (5_000_000, pytest.approx(8 / 3))
    assert peak < array.nbytes / 4


def make_labelled_tensor():
    """Return a tensor whose values encode their indices, so a wrong label is detected."""
    labels = {"a": "01", "b": "012", "c": "0123"}
    values = np.arange(2)[:, None, None] * 100 + np.arange(3)[:, None] * 10 + np.arange(4)
    return tl.tensor(values, dims=list(labels), labels=labels)


@pytest.mark.parametrize(
    "operation",
    [
        lambda t: t[:, ::-1, 1:],
        lambda t: t[0, :, [3, 1]],
        lambda t: t[:, [True, False, True]],
        lambda t: t.T,
        lambda t: t.transpose("b", "c", "a"),
        lambda t: np.moveaxis(t, 0, -1),
        lambda t: np.swapaxes(t, 0, 1),
        lambda t: t.min("b"),
        lambda t: np.min(t, axis=(0, -1)),
        lambda t: np.quantile(t, 0, "a"),
        lambda t: np.minimum.reduce(t, 1),
        lambda t: t[:1].squeeze(),
        lambda t: (t * 1 + t.min("a") * 0).clip(0, 999),
    ],
)
def test_labels_follow_their_values(operation):
    result, weights = operation(make_labelled_tensor()), {"a": 100, "b": 10, "c": 1}
    for index in np.ndindex(result.shape):
        coordinates = zip(result.dims, index, strict=True)
        assert result[index] == sum(
            weights[dim] * int(result.labels[dim][position]) for dim, position in coordinates
        )


def test_conflicting_labels_are_dropped():
    tensor = make_labelled_tensor()[0, 0]
    assert (tensor + tensor[::-1]).labels == {} and (tensor + tensor[::-1]).dims == ("c",)
    square = make_labelled_tensor()[0, :, :3]
    assert (square @ square).dims == (None, None)


@pytest.mark.parametrize(
    "options", [{"dims": ["a"]}, {"dims": "a a"}, {"labels": {0: "abc"}}, {"labels": {"a": "xy"}}]
)
def test_invalid_dims_or_labels_raise(options):
    with pytest.raises(tl.TensorLogError):
        tl.tensor(np.eye(2), **options)


@pytest.mark.parametrize("dtype", [np.float32, ">f4", ml_dtypes.bfloat16])
def test_tensor_is_an_immutable_snapshot(dtype):
    source = np.ones(3, dtype)
    tensor = tl.tensor(source)
    source[0] = 5
    for write in (
        lambda: tensor.fill(7),
        lambda: tensor[1:].sort(),
        lambda: np.add(tensor, 1, out=tensor),
        lambda: np.add.at(tensor, 0, 1),
        lambda: pickle.loads(pickle.dumps(tensor)).fill(7),
    ):
        with pytest.raises(ValueError, match="read-only"):
            write()
    assert (tensor.tolist(), source.tolist()) == ([1, 1, 1], [5, 1, 1])


def test_uncopied_large_array_has_a_note(monkeypatch):
    monkeypatch.setattr("tensorlog_nb.arrays.tensor.MAX_COPIED_BYTES", 8)
    source = np.ones(3)
    tensor = tl.tensor(source)
    assert np.shares_memory(tensor, source) and not tensor.flags.writeable
    assert "may change with its source" in get_html_text(tensor)


def test_log_tensors_have_original_dtype_axes_and_scale():
    log = tl.load(tl.sample())[:2].with_column("w", np.ones((2, 3), np.float32))
    log = log.with_column("q", np.uint8([130, 0])).with_column("r", [[1.0], [2.0, 3.0]])
    bfloat16_info = tl.FeatureInfo("bfloat16", ("token",))
    features = {"w": bfloat16_info, "r": bfloat16_info, "q": tl.FeatureInfo(scale=0.5, offset=128)}
    log = get_view(log).with_metadata(features=features).to_log()
    assert (log["w"].dims, log[0]["w"].dims) == (("observation", "token"), ("token",))
    for result in log["w"], log[0]["w"], log["r"], log["r"][1], log.features, log[0].features, log:
        assert "bfloat16" in get_html_text(result)
    assert "scale 0.5, offset 128" in get_html_text(log["q"])
    assert log["q"].dequantize().tolist() == [1, -64]


def test_pickling_preserves_display():
    tensor = make_labelled_tensor().dequantize(0.5)[1].T.show(kind="heatmap")
    assert pickle.loads(pickle.dumps(tensor))._repr_html_() == tensor._repr_html_()


def test_large_snapshot_has_numpy_statistics():
    source = np.random.default_rng(0).standard_normal((3, 1_500_001), np.float32)
    tensor, expected = tl.tensor(source), source.astype(np.float64)
    source[:] = 0
    assert np.array_equal(tensor, expected)
    summary = tensor.summary()
    assert (summary.mean, summary.std) == pytest.approx((expected.mean(), expected.std()), 1e-10)
