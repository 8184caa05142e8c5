"""safetensors files and sharded checkpoints, against the safetensors library."""

import json
import os
import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

import tensorlog_nb as tl
from tensorlog_nb.storage.content import FileContent

from ...logs import load_without_warnings, make_log
from ...tools import get_html_text
from .helpers import get_original_types, get_values

FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def describe_bytes(start, end, **extra_fields):
    return {**extra_fields, "dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}


def encode_file(header, data, padding=""):
    text = f"{padding}{json.dumps(header)}{padding}".encode()
    return len(text).to_bytes(8, "little") + text + data


def write_shards(directory, shards, weight_map=None, index_name="model.safetensors.index.json"):
    directory.mkdir(exist_ok=True)
    for file_name, values in shards.items():
        save_file({name: np.float32([x]) for name, x in values.items()}, directory / file_name)
    weight_map = weight_map or {name: file for file, values in shards.items() for name in values}
    (directory / index_name).write_text(json.dumps({"weight_map": weight_map}))
    (directory / "config.json").write_text('{"layers": 2}')
    return directory / index_name


def test_tensors_are_in_natural_order(tmp_path):
    tensors = {f"layer.{n}.w": np.float32([n]) for n in (10, 2, 1)}
    tensors["narrow"] = np.array([0.5, np.nan, -3], ml_dtypes.bfloat16)
    save_file(tensors, tmp_path / "no suffix", {"format": "np"})
    log = tl.load(tmp_path / "no suffix")
    assert list(log.features) == ["layer.1.w", "layer.2.w", "layer.10.w", "narrow"]
    assert str(log[0]["narrow"].tolist()) == "[0.5, nan, -3.0]" and "bfloat16" in get_html_text(log)
    log.save(tmp_path / "saved.log")
    assert get_original_types(tl.load(tmp_path / "saved.log")) == {"narrow": "bfloat16"}


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (encode_file({"a": describe_bytes(0, 2)}, b"12", padding=" \n"), None),
        (encode_file({"a": describe_bytes(0, 2, note=1)}, b"12"), None),
        (encode_file({"__metadata__": None, "a": describe_bytes(0, 2)}, b"12"), None),
        (encode_file({"a" * 600: describe_bytes(0, 2)}, b"12"), None),
        (encode_file({"a": describe_bytes(0, 2), "b": describe_bytes(0, 0)}, b"12"), None),
        (encode_file({}, b""), None),
        (encode_file({"a": describe_bytes(0, 2), "b": describe_bytes(1, 3)}, b"123"), "overlap"),
        (encode_file({"a": describe_bytes(0, 2), "b": describe_bytes(0, 2)}, b"12"), "overlap"),
        (encode_file({"a": describe_bytes(1, 2)}, b"12"), "1 unused byte"),
        (encode_file({"a": describe_bytes(0, 2)}, b"1234"), "2 trailing bytes"),
        (encode_file({"a": describe_bytes(0, 2)}, b"1"), "truncated"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_problem_is_reported_exactly_when_library_rejects_file(data, problem, tmp_path):
    (tmp_path / "x").write_bytes(data)
    log = load_without_warnings(tmp_path / "x")
    if problem:
        assert problem in str(*log.problems)
        with pytest.raises(safetensors.SafetensorError):
            safetensors.deserialize(data)
    else:
        expected = {name: list(tensor["data"]) for name, tensor in safetensors.deserialize(data)}
        assert get_values(log[0]) == expected and not log.problems


def test_float4_is_unpacked_like_torchao(tmp_path):
    import torch
    from safetensors.torch import save_file
    from torchao.prototype.mx_formats.kernels import f32_to_f4_unpacked, pack_uint4

    values = torch.tensor([[0, 0.5, 1, 1.5], [-2, 3, -4, 6]])
    packed = pack_uint4(f32_to_f4_unpacked(values)).view(torch.float4_e2m1fn_x2)
    save_file({"w": packed}, tmp_path / "x")
    tensor = tl.load(tmp_path / "x")[0]["w"]
    assert tensor.tolist() == values.tolist() and tensor.original_type == "float4_e2m1fn"


@pytest.mark.parametrize("code", ["F6_E2M3", "F6_E3M2"])
def test_float6_loads_as_packed_bytes(code, tmp_path):
    header = {"dtype": code, "shape": [2, 4], "data_offsets": [0, 6]}
    (tmp_path / "x").write_bytes(data := encode_file({"w": header}, bytes(range(250, 256))))
    assert len(safetensors.deserialize(data)) == 1
    log = tl.load(tmp_path / "x")
    assert log[0]["w"].tolist() == list(range(250, 256)) and "packed bytes" in repr(log[0]["w"])


@pytest.mark.parametrize(
    ("names", "index_name"),
    [
        ((FIRST, SECOND), "model.safetensors.index.json"),
        (("x.safetensors", "y.safetensors"), "model.safetensors.index.json"),
        ([f"unet.fp16-{n}-of-2.safetensors" for n in (1, 2)], "unet.safetensors.index.fp16.json"),
        ([f"unet-{n}-of-2.fp16.safetensors" for n in (1, 2)], "unet.safetensors.fp16.index.json"),
    ],
)
def test_shards_load_as_one_observation(names, index_name, tmp_path):
    index = write_shards(tmp_path, {names[0]: {"a": 1}, names[1]: {"b": 2}}, None, index_name)
    for path in index, tmp_path, tmp_path / names[1]:
        assert list(map(get_values, tl.load(path))) == [{"a": [1], "b": [2]}]
    (tmp_path / names[0]).unlink()
    assert "only 1 of its 2 shards" in str(*load_without_warnings(tmp_path).problems)


@pytest.mark.parametrize(("owner", "expected"), [(FIRST, 2), (SECOND, 9)])
def test_weight_map_selects_shard_of_duplicate_tensor(owner, expected, tmp_path):
    shards = {FIRST: {"a": 1, "w": 2}, SECOND: {"b": 3, "w": 9}}
    index = write_shards(tmp_path, shards, {"a": FIRST, "b": SECOND, "w": owner})
    assert get_values(tl.load(index)[0]) == {"a": [1], "b": [3], "w": [expected]}
    index.unlink()
    assert "several shards contain" in str(*load_without_warnings(tmp_path).problems)


def test_tensor_missing_from_its_shard_is_a_problem(tmp_path):
    index = write_shards(tmp_path, {FIRST: {"a": 1}}, {"a": FIRST, "lost": FIRST})
    assert "from their shard: lost" in str(*load_without_warnings(index).problems)


def test_index_cannot_refer_outside_its_directory(tmp_path):
    save_file({"a": np.ones(1)}, tmp_path / "private.safetensors")
    index = write_shards(tmp_path / "model", {}, {"a": "../private.safetensors"})
    with pytest.raises(tl.TensorLogError, match="no valid weight_map"):
        tl.load(index)


def test_directory_of_checkpoints_has_one_observation_each(tmp_path):
    for step in 1000, 50, 200:
        write_shards(tmp_path / f"checkpoint-{step}", {FIRST: {"a": step}, SECOND: {"b": step}})
    (tmp_path / "checkpoint-200/model.safetensors.index.json").unlink()
    log = tl.load(tmp_path)
    assert log["b"].tolist() == [[50], [200], [1000]] and len(log.where("a > 100")) == 2
    assert log.files.names == ["checkpoint-50", "checkpoint-200", "checkpoint-1000"]


@pytest.fixture
def large_file(tmp_path):
    """Return the path and the tensors of a 64 MB file, of which one tensor is half."""
    generator = np.random.default_rng(0)
    tensors = {f"w{n}": generator.integers(99, size=1 << 20).astype("f4") for n in range(8)}
    tensors["table"] = generator.integers(99, size=(1 << 13, 1 << 10)).astype("f4")
    save_file(tensors, tmp_path / "x.safetensors")
    return tmp_path / "x.safetensors", tensors


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "limit_megabytes"),
    [(repr, 24), (tl.Log.describe, 32), (lambda log: next(iter(log))["w3"], 24)],
    ids=["overview", "describe", "one tensor"],
)
def test_peak_memory_is_below_checkpoint_size(large_file, operation, limit_megabytes):
    operation(make_log({"w3": [0.5]}))
    tracemalloc.start()
    operation(tl.load(large_file[0]))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < limit_megabytes << 20


@pytest.mark.slow
def test_statistics_of_large_checkpoint_match_numpy(large_file):
    path, tensors = large_file
    (table := tensors["table"])[5000, 7] = np.nan
    save_file(tensors, path)
    log = tl.load(path)
    row, step = log.describe()["table"], pickle.loads(pickle.dumps(log[0]))
    assert (row["count"], row["nan"], row["50%"]) == (table.size, 1, np.nanmedian(table))
    assert row["mean"] == pytest.approx(np.nanmean(table, dtype=float), rel=1e-12)
    assert "[5000, 7]" in get_html_text(log.check())
    assert np.array_equal(step["w7"], tensors["w7"])


def test_load_reads_only_the_header(large_file, monkeypatch):
    read, sizes = FileContent.read, []
    monkeypatch.setattr(FileContent, "read", lambda *args: sizes.append(args[2]) or read(*args))
    assert len(tl.load(large_file[0]).features) == 9 and 0 < sum(sizes) < 1 << 20


@pytest.mark.parametrize("was_read", [True, False])
def test_read_raises_after_file_changes(large_file, was_read):
    path = large_file[0]
    os.utime(path, ns=(0, 0))
    log = tl.load(path)
    if was_read:
        log[0]["table"]
    with path.open("r+b") as file:
        file.seek(1 << 20)
        file.write(b"\1\1")
    if was_read:
        # The digest detects a change that restores the mtime.
        os.utime(path, ns=(0, 0))
    with pytest.raises(tl.LogChangedError):
        log.describe()
