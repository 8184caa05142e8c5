"""Nothing is lost when a log is refreshed, pickled, or loaded from an archive."""

import gzip
import os
import pickle

import pytest

import tensorlog_nb as tl

from ..logs import encode_log, load_without_warnings, make_log, save_as_foreign_trace


def test_table_from_stream_pickles(tmp_path):
    make_log({"x": [1, 2]}).save(path := tmp_path / "table.parquet")
    assert pickle.loads(pickle.dumps(load_without_warnings(path.read_bytes())))["x"].tolist() == [
        [1],
        [2],
    ]


@pytest.mark.parametrize(("values", "features"), [([1, 2, 3], ["x", "y"]), ([7, 8, 9], ["x"])])
def test_added_column_survives_compression_of_same_run(values, features, tmp_path):
    (path := tmp_path / "live.log").write_bytes(encode_log({"x": [1, 2]}))
    log = tl.load(path).with_column("y", [5, 6])
    path.write_bytes(gzip.compress(encode_log({"x": values})))
    assert list(log.refresh().features) == features and log["x"].ravel().tolist() == values


def test_refresh_keeps_module_names_from_keys(tmp_path):
    log = make_log({"x": [1, 2]}, scores=[1, 2], contexts=[("", 1)] * 2)
    save_as_foreign_trace(log, path := tmp_path / "trace")
    (keys := tmp_path / "keys.csv").write_text("m,default,1,1\nn,default,1,1\n", "utf-8")
    log = tl.load(path, keys=keys)
    os.utime(path)
    assert log.refresh().files.names == ["m", "n"]


def test_npz_preserves_names_that_zip_cannot_represent(tmp_path):
    columns = {"/conv/Relu": [1], "../x": [2], "x.npy": [3], "x": [4]}
    make_log(columns).save(path := tmp_path / "names.npz")
    reloaded_log = tl.load(path)
    assert {name: reloaded_log[name].ravel().tolist() for name in reloaded_log.features} == columns
    assert not reloaded_log.metadata.warnings
    with pytest.raises(tl.UsageError, match="same name"):
        make_log({"/a": [1], "_a": [2]}).save(path)
