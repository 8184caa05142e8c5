"""Quantized tensors, other libraries' arrays, and listings of values."""

import jax
import jax.experimental.sparse
import numpy as np
import pandas
import pytest
import scipy.sparse
import torch
import xarray
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tensorlog_nb as tl
from tensorlog_nb.cli_shared import format_tensor, parse_ranges_highlight

from ..tools import get_html_text

INTEGERS = arrays.integer_dtypes(endianness="=") | arrays.unsigned_integer_dtypes(endianness="=")


def round_to_float32(integer):
    """Round once, half to even, as C converts an integer."""
    dropped_bits = max(0, abs(integer).bit_length() - 24)
    quotient, remainder = divmod(integer, 1 << dropped_bits)
    return np.float32(
        (quotient + (2 * remainder + quotient % 2 > 1 << dropped_bits)) << dropped_bits
    )


@given(arrays.arrays(INTEGERS, 4), st.integers(-(2**31), 2**31 - 1))
def test_dequantize_never_overflows_integer_dtype(stored, offset):
    expected = [round_to_float32(integer - offset) * np.float32(0.3) for integer in stored.tolist()]
    assert tl.tensor(stored).dequantize(0.3, offset).tolist() == expected


def test_per_axis_quantization_displays_stored_and_real_values():
    real = tl.tensor(np.int8([[1, 2], [3, -128]]), "w").dequantize([0.5, 2], [0, 1], axis=0)
    assert real.tolist() == [[0.5, 1], [4, -258]]
    assert "-128 -258" in get_html_text(real[1]) and "-128→-258" in repr(real[1])
    assert real.quantize([0.5, 2], [0, 1], "int8", axis=0).tolist() == [[1, 2], [3, -128]]


@pytest.mark.parametrize(
    "arguments", [([1, 2],), ([1, 2, 3], 0, 0), (1, 0.5), (np.nan,), (1, 0, 2), (1, 2**70)]
)
def test_invalid_quantization_raises(arguments):
    with pytest.raises(tl.TensorLogError):
        tl.tensor(np.int8([[1, 2], [3, 4]])).dequantize(*arguments)


def test_tensor_printer_writes_int8_as_digits(tmp_path, capsys):
    tl.TensorPrinter("x", scale=2, path=tmp_path / "x")(np.int8([[-1], [65]]))
    assert (capsys.readouterr().out, (tmp_path / "x").read_text()) == ("x: -1 65 \n", "x: -1 65 ")


@pytest.mark.slow
def test_torch_tensor_shows_device_dtype_and_gradient():
    values = torch.tensor([1.5, float("nan")], requires_grad=True)
    assert "float32 [2] 1.5 1 NaN" in get_html_text(tl.tensor(values * 1))
    assert "torch on cpu requires_grad (MulBackward0)" in get_html_text(tl.tensor(values * 1))
    assert "widened from bfloat16" in get_html_text(tl.tensor(values.bfloat16()))
    assert tl.tensor(torch.tensor([2**63 - 1])).tolist() == [2**63 - 1]
    (values**2).sum().backward()
    assert tl.tensor(values)[:1].grad.tolist() == [3] and ".grad 3 1 NaN" in get_html_text(
        tl.tensor(values)
    )
    meta = tl.tensor(torch.empty(2, 3, device="meta", dtype=torch.bfloat16))
    assert meta.shape == (2, 3) and "bfloat16 [2, 3] no values" in get_html_text(meta)
    with pytest.raises(tl.UsageError, match="no values"):
        meta.summary()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_quantized_torch_tensor_keeps_stored_integers():
    real = torch.tensor([[1.0, -2.0], [0.5, 4.0]])
    wrapped_tensor = tl.tensor(torch.quantize_per_tensor(real, 0.5, 10, torch.quint8))
    assert (wrapped_tensor.tolist(), wrapped_tensor.stored.tolist()) == (
        real.tolist(),
        [[12, 6], [11, 18]],
    )
    assert "quint8, scale 0.5, zero point 10" in get_html_text(wrapped_tensor)
    scales, offsets = torch.tensor([0.5, 0.25]), torch.tensor([0, 1])
    wrapped_tensor = tl.tensor(torch.quantize_per_channel(real, scales, offsets, 0, torch.qint8))
    assert "scale 0.25 to 0.5, zero point 0 to 1, per index of axis 0" in get_html_text(
        wrapped_tensor
    )


@pytest.mark.slow
def test_module_counts_tied_weights_once_and_shows_gradients():
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(2)), torch.nn.LazyLinear(2))
    model[1].weight = model[0].weight
    model[0].bias.grad = torch.tensor([1, 2, float("inf")])
    text = get_html_text(tl.tensor(model))
    assert "15 values" in text and "same as 0.weight" in text and "1 inf in gradients" in text


@pytest.mark.slow
def test_jax_array_shows_dtype_and_placeholder():
    assert tl.tensor(jax.numpy.arange(3)).tolist() == [0, 1, 2]
    assert "1 NaN first at [1] widened from bfloat16" in get_html_text(
        tl.tensor(jax.numpy.array([1.5, np.nan], jax.numpy.bfloat16))
    )
    assert "[2, 3] no values" in get_html_text(tl.tensor(jax.ShapeDtypeStruct((2, 3), np.float32)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("library", ["scipy", "torch", "torch blocks", "torch csr", "jax"])
def test_sparse_tensor_matches_dense_tensor(library):
    dense = np.zeros((6, 8), np.float32)
    dense[1, 2], dense[4, 7], dense[4, 0] = 3, -1, 2
    factories = {
        "scipy": lambda: scipy.sparse.csr_matrix(dense),
        "torch": lambda: torch.tensor(dense).to_sparse(),
        "torch blocks": lambda: torch.tensor(dense).to_sparse(1),
        "torch csr": lambda: torch.tensor(dense).to_sparse_csr(),
        "jax": lambda: jax.experimental.sparse.BCOO.fromdense(dense),
    }
    sparse = tl.tensor(factories[library]())
    assert sparse.summary() == tl.tensor(dense).summary() and sparse[4, -1] == -1
    assert np.array_equal(sparse[::-1, 1::3].T.to_dense(), dense[::-1, 1::3].T)
    assert repr(sparse).splitlines()[-8:] == repr(tl.tensor(dense)).splitlines()[-8:]


def test_huge_sparse_matrix_is_displayed_without_densifying():
    entries = [1.0, np.nan], ([5, 700_000], [9, 123])
    wrapped_tensor = tl.tensor(scipy.sparse.coo_matrix(entries, (10**6, 10**6)))
    assert "2 stored" in get_html_text(
        wrapped_tensor
    ) and "1 NaN first at [700000, 123]" in get_html_text(wrapped_tensor)
    assert "N" in repr(wrapped_tensor).split("123]")[1].split("↓")[0].replace("NaN", "")
    with pytest.raises(tl.UsageError, match="to_dense"):
        np.asarray(wrapped_tensor)


@pytest.mark.slow
def test_xarray_and_pandas_labels_are_preserved():
    wrapped_tensor = tl.tensor(
        xarray.DataArray(np.eye(2), {"x": ["a", "b"]}, ["x", "y"], name="eye")
    )
    assert (wrapped_tensor.name, wrapped_tensor.dims, wrapped_tensor.labels) == (
        "eye",
        ("x", "y"),
        {"x": ("a", "b")},
    )
    assert tl.tensor(pandas.DataFrame({"a": [1, 2], "b": [0.5, 1]})).labels == {1: ("a", "b")}
    assert tl.tensor(pandas.DataFrame({"a": [2**60 + 1], "b": [0.5]}))[0, 0] == 2**60 + 1


@pytest.mark.slow
def test_torch_and_jax_accept_tensor():
    tensor = tl.tensor(np.float32([[1, 2], [3, 4]])).T
    for convert in torch.from_dlpack, torch.as_tensor, torch.tensor, jax.numpy.asarray:
        assert convert(tensor).tolist() == tensor.tolist()
    assert torch.nn.ReLU(inplace=True)(-tensor).tolist() == [[0, 0], [0, 0]]
    torch.from_dlpack(tensor).zero_()
    assert tensor.sum() == 10


@pytest.mark.slow
def test_arrays_on_displays_torch_and_jax(shell):
    samples = [torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse(), jax.numpy.ones(2)]
    for setting in "on", "off":
        shell.run_line_magic("tensorlog", f"arrays {setting}")
        html = shell.display_formatter.formatters["text/html"]
        assert [bool(html(array)) for array in samples] == [setting == "on"] * 3


@given(
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=9)),
    st.integers(60, 200),
)
def test_listing_fits_line_width(array, width):
    original_options = np.get_printoptions()
    lines = format_tensor(array, "x", {"linewidth": width}, include_numeric_summary=True).lines
    assert max(map(len, lines)) <= width and np.get_printoptions() == original_options


def test_elided_values_are_counted():
    array = np.arange(3000.0)
    array[1500] = np.nan
    text = str(format_tensor(array, highlight_options=parse_ranges_highlight("[2, 2997]")))
    assert "1 NaN first at [1500]" in text and "2,995 of 3,000 (99.83%)" in text
    assert "[    0,     1,    *2, ..., *2997,  2998,  2999]" in text
    listing = "".join(format_tensor(array, print_all=True).lines).rpartition("[")[2].strip("]")
    assert np.array_equal(np.array(listing.split(","), float), array, equal_nan=True)


@pytest.mark.parametrize(
    ("values", "expected_values", "expected_dtype"),
    [
        (pandas.DataFrame({"a": [0.5, np.nan], "b": [True, False]}), [[0.5, 1], [np.nan, 0]], "f8"),
        (pandas.DataFrame({"a": [1, None], "b": [2, 3]}, dtype="Int8"), [[1, 2], [None, 3]], "i1"),
        (pandas.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1, None], "i8"),
        (pandas.Series([0.5, None], dtype="Float32"), [0.5, np.nan], "f4"),
        (pandas.Series([True, None], dtype="boolean"), [True, None], "?"),
        (pandas.Series([1, None], dtype="int16[pyarrow]"), [1, None], "i2"),
        (np.array([1, np.nan, None], object), [1, np.nan, None], "f8"),
        (np.array([2**60 + 1, 0.5], object), [2**60 + 1, 0.5], "O"),
    ],
)
def test_mixed_nullable_and_object_numbers_convert_exactly(values, expected_values, expected_dtype):
    tensor = tl.tensor(values)
    assert tensor.dtype == expected_dtype
    np.testing.assert_equal(tensor.tolist(), expected_values)


LOSSES = np.r_[np.ones(40), np.nan, np.ones(9)]


@pytest.mark.parametrize(
    ("values", "location"),
    [
        (pandas.DataFrame({"run": ["a"] * 50, "loss": LOSSES}), "first at [40, 1] (loss)"),
        (pandas.DataFrame({"id": [2**60] * 50, "loss": LOSSES}), "first at [40, 1] (loss)"),
        (np.array([*LOSSES, "text"], object), "first at [40]"),
        (np.array([np.ones(2), LOSSES], object), "first at [1]"),
        (np.rec.fromarrays([np.arange(50), LOSSES], names="step,loss"), "in loss first at [40]"),
    ],
    ids=["text column", "large integers", "objects", "ragged", "structured"],
)
def test_non_numeric_array_reports_its_nan(values, location):
    assert f"1 NaN {location}" in get_html_text(tl.tensor(values))
    assert "1 NaN first in table" in get_html_text(tl.tensor({"table": values}))
