"""`.npy` and `.npz` files, as NumPy writes them."""

import gzip
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest

import tensorlog_nb as tl

from ...logs import make_log
from ...tools import get_html_text
from .helpers import get_original_types, get_skip_reasons, get_values

GRID = np.arange(24).reshape(2, 3, 4)
ARRAYS = {
    "float16": GRID.astype(np.float16),
    "big-endian": GRID.astype(">f8"),
    "fortran": np.asfortranarray(GRID.astype(np.int16)),
    "uint64": np.array([2**64 - 1, 1], np.uint64),
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 3), np.float32),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_npy_loads_as_one_observation(name, tmp_path):
    np.save(tmp_path / "weights.npy", array := ARRAYS[name])
    (tmp_path / "weights.gz").write_bytes(gzip.compress((tmp_path / "weights.npy").read_bytes()))
    for path in tmp_path.iterdir():
        (step,) = log = tl.load(path)
        assert get_values(step) == {"weights": array.tolist()}
        assert (step["weights"].shape, step["weights"].dtype.name) == (
            array.shape,
            array.dtype.name,
        )
        assert not get_original_types(log)


@pytest.mark.parametrize(("version", "field"), [(1, "é"), (2, "é"), (3, "é"), (3, "温度\\😀")])
def test_field_names_are_decoded_for_each_format_version(version, field, tmp_path):
    with (tmp_path / "r.npy").open("wb") as file:
        np.lib.format.write_array(file, np.ones(2, [(field, "f4")]), (version, 0))
    assert get_values(tl.load(tmp_path / "r.npy")[0]) == {f"r.{field}": [1, 1]}


def test_second_array_in_npy_is_reported_as_skipped(tmp_path):
    for name, second in ("a.npy", 1), ("b.npy", 2):
        with (tmp_path / name).open("wb") as file:
            np.save(file, np.ones(2))
            np.save(file, np.full(2, second))
    assert get_values(tl.load(tmp_path / "a.npy")[0]) == {"a": [1, 1]}
    assert not tl.diff(tmp_path / "a.npy", tmp_path / "b.npy").matches


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_converts_each_dtype_and_skips_objects(save, tmp_path):
    records = np.array([(1, 2.5), (3, 4.5)], [("n", "i4"), ("x", "f4")])
    other_arrays = {
        "flag": np.array([True]),
        "z": np.complex64([1 + 2j]),
        "text": "né",
        "r": records,
    }
    save(tmp_path / "x.npz", id=GRID, **ARRAYS, **other_arrays, objects=np.array([print], object))
    with zipfile.ZipFile(tmp_path / "x.npz", "a") as archive:
        archive.writestr("notes.txt", "seed 3")
    log = pickle.loads(pickle.dumps(tl.load(tmp_path / "x.npz")))
    expected = {"id": GRID.tolist()} | {name: array.tolist() for name, array in ARRAYS.items()}
    expected |= {"flag": [1], "z": [[1, 2]], "text": list("né".encode())}
    assert get_values(log[0]) == expected | {"r.n": [1, 3], "r.x": [2.5, 4.5]}
    assert get_original_types(log) == {"flag": "bool", "z": "complex64", "text": "string"}
    assert list(get_skip_reasons(log)) == ["objects", "notes.txt"]
    assert "unsupported dtype object" in get_html_text(log)


def test_large_npz_verifies_checksum_on_read(tmp_path):
    np.savez(path := tmp_path / "x.npz", first=np.zeros(1 << 20), second=np.zeros(1 << 20))
    with path.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"\1")
    log = tl.load(path)
    assert not log["second"].any()
    with pytest.raises(tl.DamagedLogError, match=r"'first' is corrupt.*CRC"):
        log["first"]


def test_npy_without_numeric_dtype_raises(tmp_path):
    np.save(tmp_path / "o.npy", np.array([{}], object))
    np.save(tmp_path / "b.npy", np.ones(2, ml_dtypes.bfloat16))
    with pytest.raises(tl.NotALogError, match="pickled objects"):
        tl.load(tmp_path / "o.npy")
    with pytest.raises(tl.NotALogError, match=r"view\(ml_dtypes.bfloat16\)"):
        tl.load(tmp_path / "b.npy")


def test_suggested_code_for_raw_bytes_runs(tmp_path):
    np.float32([1.5, -2, 3]).tofile(tmp_path / "it's.raw")
    with pytest.raises(tl.NotALogError) as error:
        tl.load(tmp_path / "it's.raw")
    code = error.value.next_steps[0].partition(": ")[2]
    assert eval(code).tolist() == [[1.5, -2, 3]]


def test_numbered_npy_files_share_a_feature_unless_directory_has_logs(tmp_path):
    for step in 10, 9:
        np.save(tmp_path / f"loss_{step}.npy", step)
    assert tl.load(tmp_path)["loss"].tolist() == [9, 10]
    make_log({"x": [1, 2, 3]}).save(tmp_path / "run.log")
    assert list(tl.load(tmp_path).features) == ["x"]
    assert len(tl.load(f"{tmp_path}/*.npy")) == 2


@pytest.mark.parametrize("name", ["x.json", "x.NPY", "x.safetensors", "x.pt", "x.zip", "x.xlsx.gz"])
def test_save_rejects_suffix_of_unwritable_format(name, tmp_path):
    with pytest.raises(tl.UsageError, match=r"\.parquet"):
        make_log({"x": [1]}).save(tmp_path / name)
    assert not list(tmp_path.iterdir())
