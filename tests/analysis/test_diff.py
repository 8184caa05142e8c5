"""`tl.diff`, against NumPy's formulas and Arm NN's quantized network."""

import json
import math
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tensorlog_nb as tl
from tensorlog_nb.cli.shell import main
from tensorlog_nb.core.view import View

from ..logs import make_log
from ..tools import get_html_text, run_tensorlog

FLOAT = tl.sample("armnn-float")
CORRECT_SQNRS = [38.5, 35.4, 35.4, 33.4, 33.4, 37.7, 37.7, 32.9, 34.5]
BAD_SCALE_SQNRS = [38.5, 35.4, 35.4, 3.5, 3.3, 4.4, 4.4, 4.0, 10.0]


def load_quantized(name):
    return tl.load(tl.sample(name)).with_quantization(tl.sample(f"{name}.csv"))


def get_only_record(reference, other, **tolerance):
    diff = tl.diff(reference, other, **tolerance)
    assert "Cannot be shown" not in get_html_text(diff) + repr(diff)
    (record,) = diff.to_records()
    return record


def make_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make_noisy_layers(sqnrs):
    """Return the outputs of two networks whose layers have these SQNRs."""
    reference = {f"layer{index}": make_normal(500, seed=index) for index in range(len(sqnrs))}
    noises = (make_normal(500, seed=99) * 10 ** (-level / 20) for level in sqnrs)
    return reference, {
        n: v + noise for (n, v), noise in zip(reference.items(), noises, strict=True)
    }


@pytest.mark.parametrize(
    ("name", "sqnrs", "suspect"),
    [("armnn-uint8", CORRECT_SQNRS, None), ("armnn-bad-scale", BAD_SCALE_SQNRS, "block2/conv")],
)
def test_suspect_is_layer_with_wrong_scale(name, sqnrs, suspect, tmp_path):
    load_quantized(name).save(tmp_path / "saved.log")
    tl.load(FLOAT).save(tmp_path / "float.npz")
    for sides in (FLOAT, load_quantized(name)), (tmp_path / "float.npz", tmp_path / "saved.log"):
        diff = pickle.loads(pickle.dumps(tl.diff(*sides)))
        assert [round(record["sqnr"], 1) for record in diff.to_records()] == sqnrs
        assert diff.suspect == suspect and not diff.matches
    assert tl.diff(tl.load(FLOAT)[1:], load_quantized(name)[1:]).suspect == suspect
    assert tl.diff(tl.load(FLOAT)[2], load_quantized(name)[2]).suspect == suspect


def test_saturation_excludes_relu_zeros():
    diff = tl.diff(FLOAT, other := load_quantized("armnn-bad-scale"))
    stored_values = np.asarray(other["block2/conv"])
    real = np.asarray(tl.load(FLOAT)["block2/conv"])
    is_clipped = (stored_values == 255) & (real > 127.5 * 0.005) | (stored_values == 0) & (
        real < -128.5 * 0.005
    )
    fractions = {record["name"]: record["saturated"] for record in diff.to_records()}
    assert fractions["block2/conv"] == is_clipped.mean() > 0.4 and fractions["block1/relu"] == 0
    assert f"{is_clipped.mean():.1%} of its values saturate" in get_html_text(diff)
    assert diff.plot().get_title("left") == "The error enters at block2/conv"


def test_unscaled_integers_have_no_suspect():
    diff = tl.diff(FLOAT, tl.sample("armnn-uint8"))
    assert diff.suspect is None and "with_quantization" in get_html_text(diff)


def test_metrics_equal_numpy_across_slabs():
    reference = make_normal(3, 700, 701)
    other = make_normal(3, 700, 701) + make_normal(3, 700, 701, seed=1) / 1e3
    reference[0, 0, 0] = 0
    record = get_only_record(np.asfortranarray(reference), other, rtol=1e-3, atol=1e-4)
    a, b = reference.astype(float), other.astype(float)
    errors = np.abs(a - b)
    fractions = errors / np.where(a == 0, np.inf, np.abs(a))
    for name, sizes in ("max_abs", errors), ("max_rel", fractions):
        assert record[name] == sizes.max() == sizes[record[f"{name}_at"]]
    assert record["mismatched"] == np.count_nonzero(~np.isclose(b, a, 1e-3, 1e-4)) > 0
    assert record["sqnr"] == pytest.approx(10 * np.log10((a**2).sum() / (errors**2).sum()))
    cosine = (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)
    assert record["cosine"] == pytest.approx(cosine, abs=1e-12)


@settings(max_examples=60)
@given(st.data(), array_shapes(min_dims=0, min_side=0), st.sampled_from(["f2", "f4", "f8"]))
def test_mismatch_count_equals_isclose(data, shape, dtype):
    reference, other = (data.draw(arrays(dtype, shape)) for _ in range(2))
    with np.errstate(all="ignore"):
        close = np.isclose(other.astype(float), reference.astype(float), equal_nan=True)
    assert get_only_record(reference, other)["mismatched"] == np.count_nonzero(~close)
    assert tl.diff(reference, reference).matches


@pytest.mark.parametrize(
    ("reference", "other", "max_abs"),
    [
        (np.uint8([0, 7]), np.uint8([255, 7]), 255),
        (np.int8([-128]), np.int8([127]), 255),
        (np.int64([2**60, 5]), np.int64([2**60 + 1, 5]), 1),
        (np.int64([-(2**63)]), np.uint64([2**64 - 1]), 2**63 + 2**64 - 1),
        (np.array([True]), np.array([False]), 1),
    ],
)
def test_integer_errors_are_exact(reference, other, max_abs):
    record = get_only_record(reference, other)
    assert (record["max_abs"], record["mismatched"]) == (max_abs, 1)
    assert get_only_record(np.int64([2**53 + 1]), np.float64([2**53]), rtol=0)["max_abs"] == 1


@pytest.mark.parametrize("unit", [1e-300, 1e300])
def test_metrics_do_not_overflow(unit):
    record = get_only_record(np.array([3, 4]) * unit, np.array([3, 4.05]) * unit)
    assert record["sqnr"] == pytest.approx(40) and 0.9999 < record["cosine"] < 1


def test_nans_and_masks_are_compared_by_index():
    record = get_only_record([np.nan, np.inf, 1, np.inf, 2], [np.nan, np.inf, np.nan, -np.inf, 2])
    assert (record["mismatched"], record["non_finite"]) == (2, 2) and math.isnan(record["sqnr"])
    assert (
        get_only_record(
            np.ma.array([1, 2, 3], mask=[1, 1, 0]), np.ma.array([5, 2, 3], mask=[1, 0, 0])
        )["mismatched"]
        == 1
    )
    diff = tl.diff(FLOAT, tl.sample("armnn-nan"))
    assert (
        diff.suspect == "block2/conv"
        and "2 of its 3 observations are unpaired" in get_html_text(diff)
    )
    assert not tl.diff(FLOAT, tl.load(FLOAT)[:2]).matches


@pytest.mark.parametrize(
    ("sqnrs", "suspect"),
    [
        ([math.inf, 135, 130, 122], None),
        ([math.inf, 130, 60, 55, 40], "layer2"),
        ([math.inf, 38, 35, 4, 3, 9], "layer3"),
        ([42, 40, 36, 33, 28], None),
        ([5, 5, 6], "layer0"),
        ([math.inf, 40, 39, 41], None),
        ([48, 47, 45, 46, 47], None),
        ([130, 3, 130, 128], None),
        ([40, 3, 38, 37, 36, 25], None),
        ([40, 3, 38, 37, 36, 4, 5], "layer5"),
        ([40, 3, 38, 37, 8, 9], "layer1"),
        ([130, 3, 30, 30], "layer1"),
        # These are from int8 copies of all-MiniLM-L6-v2: a correct one, and two with a bad scale.
        ([math.inf, 31, 32, 30, 25, 37, 24, 19, 27, 17, 19, 18, 16, 11, 19, 9], None),
        ([math.inf, 36, 38, 25, 37, 28, 23, 22, 13, 15, 10, 18, 12, 2, 14], "layer13"),
        ([math.inf, 36, 38, 25, 37, 16, 10, 5, 12], "layer5"),
        ([60, math.inf, math.inf], None),
        ([60], "layer0"),
    ],
)
def test_suspect_is_first_lasting_drop(sqnrs, suspect):
    assert tl.diff(*make_noisy_layers(sqnrs)).suspect == suspect


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_rounding_to_narrower_dtype_has_no_suspect(dtype):
    reference = {"input": make_normal(99), "a": make_normal(999), "b": make_normal(999, seed=1)}
    other = reference | {name: reference[name].astype(dtype) for name in "ab"}
    assert tl.diff(reference, other).suspect is None
    assert tl.diff(reference, other | {"b": -other["b"]}).suspect == "b"


def add_summaries(tensors, *, kept):
    statistics = {"rms": np.std, "mean": np.mean, "min": np.min, "max": np.max}
    statistics |= {"nans": lambda values: np.isnan(values).sum(), "infs": lambda values: 0}
    diff = {
        f"{n}.{title}": compute(v)
        for n, v in tensors.items()
        for title, compute in statistics.items()
    }
    return diff | {name: tensors[name] for name in kept}


@pytest.mark.parametrize(("kept", "suspect"), [("", None), ("bc", "c"), ("abc", "c")])
def test_summary_statistic_is_not_suspect(kept, suspect):
    values = make_normal(1000) - make_normal(1000).mean()
    reference = dict.fromkeys("abc", values)
    other = {"a": values + 0.02, "b": values + 0.02, "c": values.clip(-0.1, 0.1)}
    diff = tl.diff(add_summaries(reference, kept=kept), add_summaries(other, kept=kept))
    assert diff.suspect == suspect
    assert ("Not every layer's output was recorded" in get_html_text(diff)) == (kept != "abc")
    if kept:
        assert f"{len(kept)} of {len(kept)} tensor" in get_html_text(diff)


def test_summary_statistic_locates_nan():
    sides = ({"a": make_normal(9), "b": make_normal(9) * factor} for factor in (1, np.nan))
    assert tl.diff(*(add_summaries(side, kept="") for side in sides)).suspect == "b.rms"


def test_unpaired_tensors_are_listed_with_reasons():
    nhwc = make_normal(2, 5, 5, 3)
    nchw = nhwc.transpose(0, 3, 1, 2)
    reference = {"same": nhwc, "moved": nhwc, "read": nhwc, "size": nhwc, "ours": 1, "new": nhwc}
    other = {"same": nhwc, "moved": nchw, "read": nchw.reshape(nhwc.shape), "size": nhwc[0]}
    diff = tl.diff(reference, other | {"theirs": 1, "new": make_normal(2, 3, 5, 5, seed=1)})
    assert diff.unpaired == {
        "ours": "only in the reference",
        "theirs": "only in the other",
        "moved": "[2, 5, 5, 3] against [2, 3, 5, 5]; other.transpose(0, 2, 3, 1) agrees, "
        "as when the other is NCHW where the reference is NHWC",
        "size": "[2, 5, 5, 3] against [5, 5, 3]",
        "new": "[2, 5, 5, 3] against [2, 3, 5, 5]",
    }
    assert "other.reshape(2, 3, 5, 5).transpose(0, 2, 3, 1) agrees" in get_html_text(diff)
    assert "other.transpose(1, 0) agrees" in get_html_text(
        tl.diff(make_normal(9, 9), make_normal(9, 9).T)
    )
    assert "transpose" not in get_html_text(tl.diff(make_normal(9, 9), make_normal(9, 9, seed=1)))


def test_observations_pair_by_context():
    first = make_log({"x": [1, 2, 3, 4]}, scores=[0, 1, 0, 1], contexts=[("f", 2), ("g", 2)])
    second = make_log({"x": [3, 9, 1, 2]}, scores=[0, 1, None, 1], contexts=[("g", 2), ("f", 2)])
    x, reward = (diff := tl.diff(first, second)).to_records()
    assert (x["max_abs"], x["max_abs_observation"], x["mismatched"]) == (5, 3, 1)
    assert (reward["count"], reward["mismatched"]) == (3, 0)
    assert diff.unpaired == {"reward": "missing from the other in observation 0"}


@pytest.mark.parametrize("contexts", [[("f", 4)], [("f", 3), ("g", 1)]])
@pytest.mark.parametrize("selection", [[1, 2], [3, 2, 1, 0], [2]])
def test_filtered_log_pairs_by_id(contexts, selection, tmp_path):
    first = make_log({"x": [10, 20, 30, 40]}, contexts=contexts)
    second = make_log({"x": [10, 20, 31, 40]}, contexts=contexts)[selection]
    second.save(tmp_path / "selection.log")
    for other in second, tmp_path / "selection.log":
        (x,) = tl.diff(first, other).to_records()
        assert (x["count"], x["mismatched"], x["max_abs_observation"]) == (len(selection), 1, 2)


@pytest.mark.parametrize("contexts", [[("f", 3)], [("f", 1), ("g", 1), ("h", 1)]])
def test_shifted_selections_pair_by_position(contexts):
    log = make_log({"x": [1, 2, 7]}, contexts=contexts)
    (x,) = tl.diff(log[:-1], log[1:]).to_records()
    assert (x["count"], x["mismatched"], x["max_abs"]) == (2, 2, 5)


@pytest.mark.parametrize("name", ["bridge", "tfdbg", "evict-scored", "all-types"])
def test_sample_matches_itself(name):
    diff = tl.diff(tl.sample(name), tl.sample(name))
    assert diff.matches and "They match" in get_html_text(diff) and len(diff) > 1


def test_tensor_display_shows_both_sides_and_difference():
    tensor = tl.diff(FLOAT, load_quantized("armnn-bad-scale"))["block2/conv"]
    index = tensor.to_dict()["max_abs_at"]
    assert abs(tensor.difference[index]) == tensor.to_dict()["max_abs"]
    assert tensor.reference[index] == tl.load(FLOAT)[tensor.observation]["block2/conv"][index]
    assert all(side in get_html_text(tensor) for side in ("reference", "other", "difference"))


def test_outlier_is_reported_with_tensor_index():
    reference = make_normal(4, 11, 300)
    other = reference.copy()
    other[3, 10, 299] = 50
    assert "50 at [3, 10, 299] (other)" in get_html_text(tl.diff(reference, other))


def test_long_diff_omits_equal_tensors_far_from_suspect():
    reference = {f"layer{n}": make_normal(9) for n in range(60)}
    text = get_html_text(tl.diff(reference, reference | {"layer30": make_normal(9) * np.nan}))
    assert "These are 13 of 60" in text and "layer24 " in text and "layer0 " not in text


def test_non_numeric_leaf_is_unpaired():
    diff = tl.diff({"logits": [1.0], "cache": object()}, {"logits": [9.0], "cache": object()})
    assert (diff.suspect, diff.unpaired) == ("logits", {"cache": "type object is not numeric"})
    with pytest.raises(tl.UsageError, match="not numeric"):
        tl.diff(object(), [1.0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.*deprecated", "ignore:TypedStorage")
def test_packed_weights_pair_with_float_weights(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2, bias=False))
    int8 = torch.ao.quantization.quantize_dynamic(model)
    torch.save(int8.state_dict(), tmp_path / "int8.pt")
    error = (int8[1].weight().dequantize() - model[1].weight).abs().max().item()
    for other in int8, int8.state_dict(), tmp_path / "int8.pt":
        diff = tl.diff(model, other)
        assert list(diff) == ["0.weight", "0.bias", "1.weight"]
        assert diff["1.weight"].to_dict()["max_abs"] == pytest.approx(error, rel=1e-4)


def test_parallel_slabs_equal_single_pass(monkeypatch):
    reference, other = make_normal(50, 20), make_normal(50, 20, seed=1)
    other[[7, 30], 3], other[41, 5] = np.nan, 99
    (expected,) = tl.diff(reference, other).to_records()
    monkeypatch.setattr("tensorlog_nb.arrays.slabs.FLAT_SLAB_ELEMENTS", 64)
    diff = tl.diff(reference, other)
    sums = {name: pytest.approx(expected[name]) for name in ("cosine", "sqnr")}
    assert diff.to_records() == [expected | sums] and expected["max_abs_at"] == (41, 5)
    assert diff["tensor"].errors.first_non_finite.tensor_index == (7, 3)


def test_large_arrays_are_not_copied():
    reference, other = make_normal(5000, 5000), make_normal(5000, 5000, seed=1)
    repr(tl.diff(reference[:2], other[:2]))
    tracemalloc.start()
    repr(tl.diff(reference, other))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < reference.nbytes / 2


@pytest.mark.slow
def test_command_exits_1_on_mismatch(tmp_path):
    np.save(tmp_path / "a.npy", [1.0, 2.0])
    np.save(tmp_path / "b.npy", [1.0, 2.01])
    files = tmp_path / "a.npy", tmp_path / "b.npy"
    assert [
        run_tensorlog("diff", *files, *extra_arguments).returncode
        for extra_arguments in ([], ["--atol=.1"])
    ] == [
        1,
        0,
    ]
    other, scales = tl.sample("armnn-bad-scale"), tl.sample("armnn-bad-scale.csv")
    process = run_tensorlog("diff", FLOAT, other, "--quantization", scales, "--json")
    assert (process.returncode, json.loads(process.stdout)["suspect"]) == (1, "block2/conv")


def save_with_writer(tensors, path):
    with tl.Writer(path) as writer:
        writer.observe(tensors)
    return path


def save_input(tensors, kind, directory):
    """Return `tensors` as an input of tl.diff, stored as `kind`."""
    directory.mkdir()
    match kind:
        case "dict":
            return tensors
        case "npy":
            for name, values in tensors.items():
                np.save(directory / f"{name}.npy", values)
            return directory
        case "savez":
            np.savez(path := directory / "model.npz", **tensors)
        case "safetensors":
            safetensors.numpy.save_file(tensors, path := directory / "model.safetensors")
        case "pt":
            state = {name: torch.tensor(values) for name, values in tensors.items()}
            torch.save(state, path := directory / "model.pt")
        case "beside a log":
            save_with_writer({"loss": 1.0}, directory / "train.log")
            np.savez(directory / "model.npz", **tensors)
            return directory
        case _:
            log = tl.load(save_with_writer(tensors, directory / "source.log"))
            log.save(path := directory / f"saved.{kind}")
    return path


LOG_DTYPES = ["?", "i1", "u2", "i8", "f4", "f8"]
DTYPES_BY_KIND = {
    **dict.fromkeys(["dict", "npy", "savez"], (*LOG_DTYPES, "f2", "c8", "m8[s]", "M8[D]", "U1")),
    **dict.fromkeys(["safetensors", "pt", "beside a log"], (*LOG_DTYPES, "f2")),
    **dict.fromkeys(["log", "npz", "parquet", "tfrecord"], LOG_DTYPES),
}


@pytest.mark.parametrize("kind", DTYPES_BY_KIND)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(data=st.data())
def test_changing_any_stored_value_prevents_match(kind, data, tmp_path_factory):
    dtypes = data.draw(st.lists(st.sampled_from(DTYPES_BY_KIND[kind]), min_size=1, max_size=3))
    integers = [
        data.draw(arrays("i8", array_shapes(max_side=3), elements=st.integers(0, 9)))
        for _ in dtypes
    ]
    tensors = {f"x{index}": integers[index].astype(dtype) for index, dtype in enumerate(dtypes)}
    name = data.draw(st.sampled_from(list(tensors)))
    changed_tensor = tensors[name].copy()
    index = data.draw(st.integers(0, changed_tensor.size - 1))
    zero, one = np.array([0, 1]).astype(changed_tensor.dtype)
    changed_tensor.flat[index] = one if changed_tensor.flat[index] == zero else zero
    directory = tmp_path_factory.mktemp("inputs")
    reference, copy, other = (
        save_input(values, kind, directory / str(number))
        for number, values in enumerate([tensors, tensors, tensors | {name: changed_tensor}])
    )
    assert tl.diff(reference, copy).matches == (kind != "beside a log")
    assert not tl.diff(reference, other).matches


@pytest.mark.parametrize(
    ("reference", "other", "expected"),
    [
        (np.ma.array([1j, 2], mask=[0, 1]), np.array([1j, 2]), False),
        (np.ma.array([1j, 2], mask=[0, 1]), np.ma.array([1j, 7], mask=[0, 1]), True),
        (np.array([500 + 0j]), np.array([500 + 1e-3j]), True),
        (np.array([2 + 0j, 3]), np.array([2.0, 3]), True),
        (np.array([2], "m8[s]"), np.array([2], "m8[ms]"), False),
        (np.array([2, "NaT"], "m8[s]"), np.array([2000, "NaT"], "m8[ms]"), True),
        (np.array([2], "m8[s]"), np.array([2], "M8[s]"), False),
        (np.array([2], "m8[s]"), np.array([2]), False),
        (np.array(["9999-01-01"], "M8[D]"), np.array(["2000-01-01"], "M8[ns]"), False),
        (
            pd.Series([2**61 + 1, None], dtype="Int64"),
            pd.Series([2**61, None], dtype="Int64"),
            False,
        ),
        (pd.Series([2**61, None], dtype="Int64"), pd.Series([2**61, None], dtype="Int64"), True),
    ],
)
def test_values_keep_their_dtype_semantics(reference, other, expected):
    diff = tl.diff(reference, other)
    assert diff.matches == expected and "Cannot be" not in repr(diff)


def test_complex_error_is_a_modulus(tmp_path):
    np.save(tmp_path / "other.npy", np.complex64([1j, 4 + 4j]))
    record = get_only_record(np.array([1j, 1]), tmp_path / "other.npy")
    assert (record["max_abs"], record["max_abs_at"], record["count"]) == (5, (1,), 2)


def test_each_file_has_its_own_scale(tmp_path):
    log = tl.load(save_with_writer({"x": np.uint8([4, 100])}, tmp_path / "stored.log"))
    for side, scales in ("a", [0.5, 0.25]), ("b", [0.5, 1.0]):
        (tmp_path / side).mkdir()
        for index, scale in enumerate(scales):
            log.with_quantization({"x": (scale, 0)}).save(tmp_path / side / f"{index}.log")
    tensor = tl.diff(tmp_path / "a", tmp_path / "b")["x"]
    assert (tensor.errors.mismatched, tensor.difference.tolist()) == (2, [3, 75])


def test_diff_is_unaffected_by_later_writes_to_its_source(monkeypatch):
    other = np.full(3, 2.0)
    copied_diff = tl.diff(np.zeros(3), other)["tensor"]
    monkeypatch.setattr("tensorlog_nb.analysis.diff.inputs.MAX_COPIED_BYTES", 0)
    digested_diff = tl.diff(np.zeros(3), other)["tensor"]
    assert digested_diff.other.tolist() == [2, 2, 2]
    other[1] = 0
    assert copied_diff.other.tolist() == [2, 2, 2]
    with pytest.raises(tl.LogChangedError, match="modified after"):
        digested_diff.other.tolist()


def test_directory_reads_each_file_a_bounded_number_of_times(tmp_path, monkeypatch):
    for index in range(300):
        np.save(tmp_path / f"layer{index}_output.npy", np.ones(2))
    cell_counts, read = [], View.read

    def count_cells(view, keys):
        columns = read(view, keys)
        cell_counts.append(len(view) * len(columns))
        return columns

    monkeypatch.setattr(View, "read", count_cells)
    diff = tl.diff(tmp_path, tmp_path)
    assert diff.matches and len(diff) == 300 and sum(cell_counts) < 2 * 300 * 64


def test_unordered_tensors_have_suspect_only_if_one_is_an_outlier():
    def find_suspect(names, sqnrs):
        sides = (dict(zip(names, side.values(), strict=True)) for side in make_noisy_layers(sqnrs))
        diff = tl.diff(*sides)
        assert not diff.is_ordered and "enters" not in repr(diff)
        return diff.suspect

    for names in ["embed.weight", "up.weight", "down.weight"], ["head", "norm", "stem"]:
        assert find_suspect(names, [15, 30, 31]) is None
        assert find_suspect(names, [40, 2, 3]) is None
        assert find_suspect(names, [40, 2, 41]) == names[1]


def test_fused_layer_does_not_hide_later_fault():
    conv, norm, head = (make_normal(99, seed=seed) for seed in range(3))
    reference = {"stem": conv, "norm": norm, "head": head}
    assert tl.diff(reference, {"stem": norm, "norm": norm, "head": head}).suspect is None
    assert tl.diff(reference, {"stem": norm, "norm": norm, "head": -head}).suspect == "head"


def test_summaries_of_recorded_tensors_are_omitted():
    side = add_summaries({"a": make_normal(9), "b": make_normal(9)}, kept="a")
    names = set(tl.diff(side, side))
    assert {"a", "b.mean"} <= names and "a.mean" not in names


def test_name_map_and_wrapper_prefixes_pair_names():
    reference, other = {"fc": [1], "head": [2]}, {"dense": [1], "head": [2]}
    for name_map in {"dense": "fc"}, lambda name: name.replace("dense", "fc"):
        assert tl.diff(reference, other, name_map=name_map).matches
    assert tl.diff(reference, {"module": {"_orig_mod": reference}}).matches
    with pytest.raises(tl.UsageError, match="maps both 'dense' and 'head' to 'head'"):
        tl.diff(reference, other, name_map={"dense": "head"})


def test_tied_weights_match_checkpoint_that_stores_one_name(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    safetensors.torch.save_model(model, path := tmp_path / "model.safetensors")
    assert tl.diff(model, path).matches and tl.diff(path, model).matches
    model[1].weight = torch.nn.Parameter(model[0].weight.clone())
    assert tl.diff(model, path).unpaired == {"1.weight": "only in the reference"}


def test_skipped_file_is_in_json_and_exit_status(tmp_path, capsys):
    directory = save_input({"x": np.ones(2)}, "beside a log", tmp_path / "run")
    for arguments, expected_status in ([], 1), (["--tensor", "loss"], 4):
        status = main(["diff", str(directory), str(directory), "--json", *arguments])
        (skipped_entry,) = json.loads(capsys.readouterr().out)["skipped"]
        assert (status, skipped_entry["kind"]) == (expected_status, "file")
    assert "model.npz" in repr(tl.diff(directory, directory))


@pytest.mark.parametrize("length", [2, 300_000])
def test_first_mismatched_nan_is_the_earliest_on_any_rank(tmp_path, length):
    for run, nan_steps in ("good", [None, None]), ("bad", [2, 1]):
        for rank, nan_step in enumerate(nan_steps):
            with tl.Writer(tmp_path / f"{run}.rank{rank}.log") as writer:
                for step in range(3):
                    values = np.full(length, np.nan if step == nan_step else 1, np.float32)
                    writer.observe({"step": step, "rank": rank, "x": values})
    reference = tl.load(tmp_path / "good.log")
    for log in reference, reference[::-1]:
        observation = log[tl.diff(log, tl.load(tmp_path / "bad.log"))["x"].observation]
        assert (observation["step"].item(), observation["rank"].item()) == (1, 1)


@pytest.mark.parametrize("pattern", ["{run}.rank{index}.log", "{run}-{index}.log"])
def test_files_of_runs_with_different_names_and_lengths_are_paired(tmp_path, pattern):
    logs = []
    for run, step_count in ("long", 5), ("short", 3):
        paths = [tmp_path / pattern.format(run=run, index=index) for index in range(2)]
        for index, path in enumerate(paths):
            with tl.Writer(path) as writer:
                for step in range(step_count):
                    writer.observe({"x": [step, index], "y": float(step_count)})
        logs.append(tl.load(paths))
    diff = tl.diff(*logs)
    assert diff.paired == 6 and diff["x"].to_dict()["mismatched"] == 0
    if "rank" in pattern:
        assert "long.log against short.log" in repr(diff)
        assert tl.diff(logs[0], tl.load(paths[1]))["x"].to_dict()["mismatched"] == 0
        assert "5 → 3  long.rank1.log" in repr(tl.compare(*logs))
