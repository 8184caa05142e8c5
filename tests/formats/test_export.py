import csv
import gzip
import re
import sys

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.numpy

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view

from ..logs import (
    EDGE_CASES,
    SAMPLES,
    encode_log,
    get_log_content,
    get_log_path,
    load_without_warnings,
    make_log,
    repeat_log_bytes,
)

ALL_TYPES = load_without_warnings("all-types")
WEIGHTS = {"weight": np.ones(2)}


@pytest.mark.parametrize("name", SAMPLES + EDGE_CASES)
def test_saved_log_equals_original(name, tmp_path):
    log, path = load_without_warnings(name), tmp_path / "out"
    log.save(path)
    assert log.problems or path.read_bytes() == get_log_path(name).read_bytes()
    assert get_log_content(load_without_warnings(path)) == get_log_content(log)
    log[1::2].save(path)
    part, saved_log = log[1::2], load_without_warnings(path)
    assert get_log_content(saved_log) == get_log_content(part) and [s.id for s in saved_log] == [
        s.id for s in part
    ]


def test_json_spacing_is_preserved_and_suffix_compresses(tmp_path):
    data = encode_log({"x": [1, 2]}, separators=(", ", ": ")) + b"\n"
    load_without_warnings(data).save(tmp_path / "OUT.LOG.GZ")
    assert gzip.decompress((tmp_path / "OUT.LOG.GZ").read_bytes()) == data


def test_multiple_schemas_and_chunks_round_trip(tmp_path):
    mixed_data = encode_log({"x": [[1, 2]]}, scores=[1]) + encode_log({"x": [[3, 4, 5]], "y": [7]})
    for data in mixed_data, repeat_log_bytes("inline", 10 << 20):
        (log := load_without_warnings(data)[::-1]).save(tmp_path / "out")
        log.save(tmp_path / "out.parquet")
        expected = log.to_arrow().drop_columns("context")
        for table in (
            tl.load(tmp_path / "out").to_arrow(),
            pyarrow.parquet.read_table(tmp_path / "out.parquet"),
        ):
            assert all(
                table[name].to_pylist() == expected[name].to_pylist()
                for name in expected.column_names[:3]
            )
    assert load_without_warnings(mixed_data).to_arrow().to_pydict() | {"id": 0} == {
        "context": ["", ""],
        "id": 0,
        "x": [[1, 2], [3, 4, 5]],
        "y": [None, 7],
        "score": [1, None],
    }


def test_table_formats_are_bit_exact(tmp_path):
    for suffix in "parquet", "npz", "csv":
        ALL_TYPES.save(tmp_path / f"out.{suffix}")
    table, frame = pyarrow.parquet.read_table(tmp_path / "out.parquet"), ALL_TYPES.to_pandas()
    with (tmp_path / "out.csv").open(newline="") as file:
        column_names, *rows = csv.reader(file)
    with np.load(tmp_path / "out.npz") as archive:
        assert archive["context_names"][archive["context"]].tolist() == [
            s.context for s in ALL_TYPES
        ]
        for name, values in ALL_TYPES.to_numpy().items():
            columns = [
                index
                for index, column_name in enumerate(column_names)
                if column_name.partition("[")[0] == name
            ]
            texts = np.array(rows)[:, columns].astype(values.dtype)
            for actual in (
                archive[name],
                np.stack(frame[name].to_numpy()),
                np.stack(table[name].to_numpy()),
                texts,
            ):
                assert actual.dtype == values.dtype
                assert np.array_equal(actual.reshape(values.shape), values, equal_nan=True)


def test_missing_score_differs_from_zero_and_nan(tmp_path):
    log = make_log({"context": [1, 2, 3]}, scores=[0, None, np.nan])
    assert log.to_pandas().columns.tolist() == ["context_", "id", "context", "score"]
    assert log.to_pandas()["score"].isna().tolist() == [False, True, False]
    assert log.to_arrow()["score"].is_null().to_pylist() == [False, True, False]
    log.save(tmp_path / "out.csv"), log.save(tmp_path / "out.npz")
    assert (tmp_path / "out.csv").read_text().split()[1:] == [",0,1,0.0", ",1,2,", ",2,3,nan"]
    with np.load(tmp_path / "out.npz") as archive:
        assert archive["score_missing"].tolist() == [False, True, False]


def test_names_are_escaped(tmp_path):
    name = "=1+1<script src=//x>\ud800"
    log = make_log({name: [-1]}, contexts=[("@f", 1)])
    for suffix in "csv", "html", "parquet", "npz":
        log.save(tmp_path / f"out.{suffix}")
    header, row = (tmp_path / "out.csv").read_text().splitlines()
    assert header.startswith("context,id,'=1+1") and row == "'@f,0,-1"
    page = (tmp_path / "out.html").read_text()
    assert "&lt;script" in page and not re.search(r'<script|<link|src="(?!data:)', page)


def test_failed_save_leaves_no_file(tmp_path, monkeypatch):
    (path := tmp_path / "a.log").write_bytes(repeat_log_bytes("inline", 9 << 20))
    log = tl.load(path)
    with pytest.raises(tl.TensorLogError, match="is the log being read"):
        log[:1].save(path)
    path.write_bytes(b"")
    with pytest.raises(tl.LogChangedError):
        log.save(tmp_path / "b.log")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"tensorlog_nb\[arrow\]"):
        ALL_TYPES.save(tmp_path / "b.parquet")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    "suffix", ["", ".log", ".log.gz", ".tfrecord", ".csv", ".tsv", ".npz", ".parquet"]
)
def test_save_overwrites_only_a_log_of_the_same_format(suffix, tmp_path):
    path = tmp_path / f"train{suffix}"
    for data in b"loss: 0.5 0.25 \n", b'{"features":[1]}\n', safetensors.numpy.save(WEIGHTS):
        path.write_bytes(data)
        with pytest.raises(tl.WriteError, match="Cannot overwrite"):
            make_log({"x": [1]}).save(path)
        assert path.read_bytes() == data
    path.write_bytes(b"")
    make_log({"x": [1]}).save(path)
    first_version = path.read_bytes()
    make_log({"x": [2]}).save(path)
    assert path.read_bytes() != first_version


@pytest.mark.parametrize("suffix", [".parquet", ".npz", ".tfrecord", ".parts"])
def test_export_omits_define_values_by_default(suffix, tmp_path):
    view = get_view(make_log({"x": [1]}))
    module = tl.Module(command=("clang", "-DHOST=10.20.30.41", "-D", "KEY=hunter2", "-DNDEBUG"))
    log = view.with_metadata(modules=[module]).to_log()
    partition = "size" if suffix == ".parts" else None
    log.save(default_path := tmp_path / f"a{suffix}", partition=partition)
    log.save(full_path := tmp_path / f"b{suffix}", partition=partition, include_defines=True)
    assert tl.load(default_path).metadata.command == (
        "clang",
        "-DHOST=…",
        "-D",
        "KEY=…",
        "-DNDEBUG",
    )
    assert tl.load(full_path).metadata.command == module.command


def test_save_keeps_archives_and_tables_of_other_programs(tmp_path):
    np.savez(tmp_path / "data.npz", id=np.arange(3))
    pyarrow.parquet.write_table(pyarrow.table({"context": ["a"]}), tmp_path / "data.parquet")
    for path in list(tmp_path.iterdir()):
        with pytest.raises(tl.WriteError, match="Cannot overwrite"):
            make_log({"x": [1]}).save(path)


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("a.parqet", ".parquet"),
        ("a.cvs.gz", ".csv"),
        ("a.tfrec", ".tfrecord"),
        ("a.log.gzip", ".gz"),
    ],
)
def test_misspelled_suffix_raises_with_suggestion(name, suggestion, tmp_path):
    with pytest.raises(tl.UsageError, match=f"Did you mean {suggestion}"):
        make_log({"x": [1]}).save(tmp_path / name)


@pytest.mark.parametrize("name", ["a.Oz", "a.log.2", "a.txt", "a.out", "a.bin", "a.c.o.trace"])
def test_unrelated_suffix_selects_llvm_format(name, tmp_path):
    make_log({"x": [1]}).save(path := tmp_path / name)
    assert path.read_bytes().startswith(b'{"features"')


def test_trace_preserves_observation_ids(tmp_path):
    log = make_log({"x": range(7)}, contexts=[("f", 4), ("g", 3)])[[1, 3, 4, 5]]
    log.save(path := tmp_path / "selection.tfrecord")
    assert [step.id for step in tl.load(path)] == [1, 3, 0, 1]


def test_csv_has_the_shortest_text_of_each_float32(tmp_path):
    generator = np.random.default_rng(0)
    values = np.float32(generator.normal(size=20_000) * 10.0 ** generator.integers(-17, 17, 20_000))
    values[:8] = 1, 0.3, 1e-14, 1e14, 16777216, 1e10, 0.001, 99999.99
    make_log({"x": values}).save(tmp_path / "x.csv")
    rows = csv.DictReader((tmp_path / "x.csv").read_text().splitlines())
    assert [float(row["x"]) for row in rows] == [float(str(value)) for value in values]


@pytest.mark.parametrize(("suffix", "delimiter"), [(".csv", ","), (".tsv", "\t")])
def test_csv_quotes_special_characters(suffix, delimiter, tmp_path):
    log = make_log(
        {"x": [0.5, -0.0], "y": [-3, 2**62]}, contexts=[('a,"b"\t\n', 2)], scores=[None, 1]
    )
    log.save(path := tmp_path / f"table{suffix}")
    with path.open(newline="") as file:
        assert list(csv.reader(file, delimiter=delimiter))[1:] == [
            ['a,"b"\t\n', "0", "0.5", "-3", ""],
            ['a,"b"\t\n', "1", "-0.0", str(2**62), "1.0"],
        ]


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i4", "i8", "u8"])
def test_csv_numbers_round_trip(dtype, tmp_path):
    values = np.frombuffer(np.random.default_rng(0).bytes(80_000), dtype).copy()
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    values[:2] = limits.min, limits.max
    if "f" in dtype:
        values[2:8] = 0.1, np.nan, np.inf, -np.inf, -0.0, limits.smallest_subnormal
    make_log({"x": values}).save(tmp_path / "x.csv")
    texts = [row["x"] for row in csv.DictReader((tmp_path / "x.csv").read_text().splitlines())]
    np.testing.assert_array_equal(np.array(texts).astype(dtype), values, strict=True)
    assert "f" not in dtype or texts[2:7] == ["0.1", "nan", "inf", "-inf", "-0.0"]
