"""Files that are loaded together keep their own metadata."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import tensorlog_nb as tl

from ..logs import encode_log, make_log


@pytest.mark.parametrize("suffix", ["", ".log", ".parquet", ".tfrecord"])
def test_scales_and_roles_apply_per_file(suffix, tmp_path):
    (directory := tmp_path / "logs").mkdir()
    log = make_log({"q": np.int8([[2, 4]]), "same": np.int8([1])}, scores=[1])
    log = log.with_quantization({"same": (3, 1)})
    log.with_quantization({"q": (0.5, 0)}).with_roles(better="higher").save(directory / "a.log")
    log.with_quantization({"q": (10, 1)}).with_roles(action="same").save(directory / "b.log")
    log.with_roles(better="lower").save(directory / "c.log")
    corpus = tl.load(directory)
    if suffix:
        corpus.save(path := tmp_path / f"all{suffix}")
        corpus = tl.load(path)
    metadata = corpus.metadata
    assert (metadata.features["q"].scale, metadata.features["same"].scale) == (None, 3)
    assert metadata.scoring.better is None and "action" not in metadata.roles
    assert sorted(title.split()[-1] for title in metadata.warnings) == ["roles", "scales"]
    assert [step["q"].dequantize()[0] for step in corpus[:2]] == [1, 10]
    assert "scale" not in repr(corpus[2]["q"])
    files = [file.metadata for file in corpus.files]
    assert [file.features["q"].scale for file in files] == [0.5, 10, None]
    assert [file.scoring.better for file in files] == ["higher", None, "lower"]
    assert [file.roles.get("action") for file in files] == [None, "same", None]
    overridden = corpus.with_quantization({"q": (7, 0)}).with_roles(action="q")
    assert [step["q"].dequantize()[0] for step in overridden] == [14] * 3
    assert overridden[1:2].metadata.roles["action"] == "q"


def test_directory_load_records_skipped_files_that_may_contain_tensors(tmp_path):
    (tmp_path / "train.log").write_bytes(encode_log({"x": [1]}))
    np.savez(tmp_path / "model.npz", weight=np.ones(2))
    (tmp_path / "weights.h5").write_bytes(b"\x89HDF\r\n")
    (tmp_path / "config.json").write_text('{"layers": 2}', "utf-8")
    (tmp_path / "main.o").write_bytes(b"\x7fELF")
    diff = tl.diff(tmp_path, tmp_path / "train.log")
    assert [entry.name for entry in diff.skipped] == ["model.npz", "weights.h5"]
    assert not diff.matches


def test_interrupted_run_has_no_summed_score(tmp_path):
    header, _, body = encode_log({"x": [1, 2]}, scores=[1, 2]).partition(b"\n")
    for name, is_complete in ("a", b"false"), ("b", b"true"), ("c", b"false"):
        stored_metadata = b',"tensorlog_nb":{"version":1,"modules":[{"whole":%b}]}}\n' % is_complete
        (tmp_path / f"{name}.log").write_bytes(header[:-1] + stored_metadata + body)
    assert tl.load(tmp_path).describe_contexts().scores.tolist() == [None, 3, None]


def test_empty_log_does_not_inherit_adjacent_metadata(tmp_path):
    (tmp_path / "a.log").write_bytes(encode_log({"x": [1, 2]}).partition(b"\n")[0] + b"\n")
    make_log({"x": [1, 2]})[:1].save(tmp_path / "b.log")
    log = tl.load(tmp_path, strict=True)
    assert [module.details.functions_digest is not None for module in log.metadata.modules] == [
        False,
        True,
    ]


def test_partitioned_log_is_saved_without_part_links(tmp_path):
    make_log({"x": [1, 2]}).save(tmp_path / ".parts", partition="size")
    log = tl.load(tmp_path / ".parts")
    log.save(tmp_path / "a.log")
    log.save(tmp_path / "b.log")
    assert tl.load(tmp_path).files.names == ["a.log", "b.log"]


def test_missing_part_does_not_join_contexts(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.core.view.View.compute_chunk_bounds", split_into_pairs)
    make_log({"x": range(6)}, contexts=[("f", 3), ("g", 3)]).save(tmp_path, partition="size")
    (tmp_path / "part-000001.parquet").unlink()
    log = tl.load(tmp_path)
    assert [step.context for step in log] == ["f", "f", "g", "g"]
    assert "contain 4 of the 6 saved" in repr(log) and "4 of the 6" in repr(log.check())


def test_externally_reordered_modules_keep_their_names(tmp_path):
    for name, values in ("a", [1, 2]), ("b", [3, 4]):
        (tmp_path / f"{name}.log").write_bytes(encode_log({"x": values}))
    tl.load(tmp_path).save(path := tmp_path / "both.parquet")
    assert not tl.load(path).metadata.warnings
    pq.write_table(pq.read_table(path).take([2, 3, 0, 1]), path)
    log = tl.load(path)
    assert log.files["a.log"]["x"].ravel().tolist() == [1, 2] and log.metadata.warnings


def split_into_pairs(view, nbytes=0):
    return [(start, min(start + 2, len(view))) for start in range(0, len(view), 2)]
