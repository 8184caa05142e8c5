"""Files from `torch.save` and `torch.distributed.checkpoint`, against PyTorch."""

import argparse
import io
import pickle
import sys
import zipfile
from collections import OrderedDict
from compression import zstd
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import tensorlog_nb as tl

from ...logs import load_without_warnings
from .helpers import FileCreator, get_original_types, get_skip_reasons, get_values

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage|Sparse|single process)")

GRID = torch.arange(12.0).reshape(3, 4)
PARAMETRIZE_FORMAT = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def save_and_load(value, tmp_path, is_zip=True, **options):
    torch.save(value, tmp_path / "x.pt", _use_new_zipfile_serialization=is_zip, **options)
    return pickle.loads(pickle.dumps(tl.load(tmp_path / "x.pt")))


@PARAMETRIZE_FORMAT
def test_dense_quantized_and_sparse_tensors_match_pytorch(is_zip, tmp_path):
    scales, zero_points = torch.tensor([0.1, 0.3, 0.7]), torch.tensor([0, 1, -2])
    model = {
        "w": nn.Parameter(GRID),
        "view": GRID.T[1:, ::2],
        "tail": GRID[1:],
        "broadcast": GRID[0].expand(2, 4),
        "negated": torch._neg_view(GRID),
        "narrow": GRID.bfloat16(),
        "mask": GRID > 5,
        "empty": GRID[:0],
        "q": torch.quantize_per_tensor(GRID, 0.3, 7, torch.quint8),
        "channels": torch.quantize_per_channel(GRID, scales, zero_points, 0, torch.qint8),
        "coo": GRID.to_sparse(),
        "csr": GRID.bfloat16().to_sparse_csr(),
    }
    if is_zip:
        model["float8"] = GRID.to(torch.float8_e4m3fn)
    checkpoint = {"model": model, "epoch": 3, "betas": (0.5, 0.25), "nothing": None}
    log = save_and_load(checkpoint, tmp_path, is_zip)
    dense = {name: t.dequantize() if t.is_quantized else t.to_dense() for name, t in model.items()}
    expected = {f"model.{name}": tensor.tolist() for name, tensor in dense.items()}
    assert get_values(log[0]) == expected | {"epoch": 3, "betas": [0.5, 0.25]}
    assert get_original_types(log)["model.narrow"] == "bfloat16" and not get_skip_reasons(log)


@PARAMETRIZE_FORMAT
@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_values_and_namespaces_load_without_pytorch(is_zip, protocol, tmp_path, monkeypatch):
    checkpoint = {
        "z": torch.tensor([1 + 2j]).conj(),
        "best": np.float64(0.5),
        "rng": np.asfortranarray(np.arange(6, dtype=np.uint32).reshape(2, 3)),
        "args": argparse.Namespace(lr=0.1, out=Path("a"), milestones=[1, 2]),
        "ratio": Fraction(1, 3),
        "meta": torch.empty(2, device="meta"),
    }
    path = tmp_path / "x.pt"
    torch.save(checkpoint, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    monkeypatch.setitem(sys.modules, "torch", None)
    log = tl.load(path)
    arguments = {"args.lr": 0.1, "args.out": list(b"a"), "args.milestones": [1, 2]}
    expected = {"z": [[1, -2]], "best": 0.5, "rng": [[0, 1, 2], [3, 4, 5]]} | arguments
    assert get_values(log[0]) == expected
    reasons = {
        "ratio": "unsupported type fractions.Fraction",
        "meta": "a meta tensor has no values",
    }
    assert get_skip_reasons(log) == reasons


@PARAMETRIZE_FORMAT
def test_pickled_module_has_state_dict_names(is_zip, tmp_path):
    model = nn.Sequential(OrderedDict(fc=nn.Linear(2, 3), norm=nn.BatchNorm1d(3)))
    expected = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    assert get_values(save_and_load(model, tmp_path, is_zip)[0]) == expected


def test_float8_and_float4_match_in_memory_and_in_both_file_formats(tmp_path):
    all_bytes = torch.arange(256, dtype=torch.uint8).reshape(2, -1)
    names = ["float4_e2m1fn_x2", "float8_e4m3fn", "float8_e5m2"]
    tensors = {name: all_bytes.clone().view(getattr(torch, name)) for name in names}
    expected = {name: tl.tensor(tensor).tolist() for name, tensor in tensors.items()}
    assert expected[names[0]][0][:6] == [0, 0, 0.5, 0, 1, 0]
    assert str(expected[names[1]]) == str(tensors[names[1]].float().tolist())
    safetensors.torch.save_file(tensors, tmp_path / "x")
    for log in tl.load(tmp_path / "x"), save_and_load(tensors, tmp_path):
        assert str(get_values(log[0])) == str(expected)


def test_large_file_stays_on_disk_and_recompressed_archive_loads(tmp_path):
    log = save_and_load({"w": torch.ones(3 << 20)[5:]}, tmp_path)
    assert len(pickle.dumps(log)) < 100_000
    with (
        zipfile.ZipFile(tmp_path / "x.pt") as source,
        zipfile.ZipFile(tmp_path / "y.pt", "w", zipfile.ZIP_DEFLATED) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name))
    assert tl.diff(log, tmp_path / "y.pt").matches


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config_name",
    ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig", "Float8WeightOnlyConfig"],
)
def test_torchao_weights_are_dequantized(config_name, tmp_path):
    from torchao import quantization

    model = nn.Linear(32, 16, bias=False)
    quantization.quantize_(model, getattr(quantization, config_name)())
    expected = {"weight": model.weight.dequantize().tolist()}
    assert get_values(save_and_load(model.state_dict(), tmp_path)[0]) == expected
    assert tl.tensor(model.weight).tolist() == expected["weight"]


@PARAMETRIZE_FORMAT
def test_loading_runs_no_pickled_code(is_zip, tmp_path):
    creator = FileCreator(tmp_path / "created")
    log = save_and_load({"w": torch.ones(1), "creator": creator}, tmp_path, is_zip)
    assert get_values(log[0]) == {"w": [1]} and list(get_skip_reasons(log)) == ["creator"]
    assert not tl.diff(log, log).matches
    with pytest.raises(tl.NotALogError, match="pickle"):
        tl.load(io.BytesIO(pickle.dumps(creator)))
    assert not creator.path.exists()


@pytest.mark.parametrize(
    "data",
    [b"})" + b"\x85" * 1_000_000 + b"Ns.", b"\x96" + (1 << 36).to_bytes(8, "little"), b"\x82\x01."],
    ids=["nested tuples", "huge bytearray", "extension code"],
)
def test_corrupt_pickle_raises_without_exhausting_resources(data, tmp_path):
    with zipfile.ZipFile(tmp_path / "x.pt", "w") as archive:
        archive.writestr("x/data.pkl", data)
    with pytest.raises(tl.DamagedLogError, match="pickle"):
        tl.load(tmp_path / "x.pt")


@pytest.fixture
def sharded_checkpoint(tmp_path):
    """Write one tensor in row chunks and one in column chunks, with a file per chunk."""
    from torch.distributed.checkpoint import metadata, planner

    class ChunkPlanner(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            self.chunks, items = {}, []
            for name, axis in ("rows", 0), ("columns", 1):
                for start, chunk in (2, GRID.split(2, axis)[1]), (0, GRID.split(2, axis)[0]):
                    offsets = torch.Size([start * (axis == 0), start * (axis == 1)])
                    index = metadata.MetadataIndex(name, offsets)
                    region = metadata.ChunkStorageMetadata(offsets, chunk.shape)
                    properties = metadata.TensorProperties(GRID.dtype)
                    data = planner.TensorWriteData(region, properties, GRID.shape)
                    items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, None, data))
                    self.chunks[index] = chunk
            return planner.SavePlan(items, planner_data={})

        def resolve_data(self, item):
            return self.chunks[item.index]

    writer = dcp.FileSystemWriter(tmp_path / "step", single_file_per_rank=False)
    dcp.save({}, storage_writer=writer, planner=ChunkPlanner(), no_dist=True)
    return tmp_path / "step"


def test_distributed_checkpoint_assembles_chunks(sharded_checkpoint):
    expected = {"rows": torch.empty(3, 4), "columns": torch.empty(3, 4)}
    dcp.load(expected, checkpoint_id=sharded_checkpoint, no_dist=True)
    members = [sharded_checkpoint / ".metadata", sharded_checkpoint / "__0_1.distcp"]
    for path in sharded_checkpoint, sharded_checkpoint.parent, *members:
        (step,) = pickle.loads(pickle.dumps(tl.load(path)))
        assert get_values(step) == {name: tensor.tolist() for name, tensor in expected.items()}


@pytest.mark.parametrize("is_compressed", [False, True])
def test_distributed_checkpoint_loads_nested_state(is_compressed, tmp_path):
    # PyTorch's own extension requires a third-party zstd package.
    extension = SimpleNamespace(
        get_descriptor=lambda: "stream.zstd/1", transform_to=partial(zstd.open, mode="wb")
    )
    state = {"model": {"w": GRID.bfloat16(), "step": torch.tensor(7)}, "groups": [{"lr": 0.5}]}
    writer = dcp.FileSystemWriter(tmp_path, _extensions=[extension] if is_compressed else [])
    dcp.save(state, storage_writer=writer, no_dist=True)
    expected = {"model.w": GRID.tolist(), "model.step": 7, "groups.0.lr": 0.5}
    assert get_values(tl.load(tmp_path)[0]) == expected


def test_incomplete_distributed_checkpoint_names_the_cause(sharded_checkpoint):
    data_file = sharded_checkpoint / "__0_0.distcp"
    data_file.write_bytes(data_file.read_bytes()[:-1])
    log = load_without_warnings(sharded_checkpoint)
    assert "__0_0.distcp is truncated" in str(*log.problems) and len(log.features) == 1
    data_file.unlink()
    assert "__0_0.distcp is missing" in str(*load_without_warnings(sharded_checkpoint).problems)
    creator = FileCreator(sharded_checkpoint / "created")
    (sharded_checkpoint / ".metadata").write_bytes(pickle.dumps(creator))
    with pytest.raises(tl.TensorLogError, match="distributed checkpoint"):
        tl.load(sharded_checkpoint)
    (sharded_checkpoint / ".metadata").unlink()
    with pytest.raises(tl.TensorLogError, match=r"no \.metadata"):
        tl.load(sharded_checkpoint)
    assert not creator.path.exists()


@pytest.fixture
def two_rank_mesh():
    """Return rank 0's view of a mesh on the fake backend, which opens no socket."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield torch.distributed.init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_dtensor_shard_is_never_presented_as_the_full_tensor(two_rank_mesh, tmp_path):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    tensors = {
        "replicated": DTensor.from_local(GRID.clone(), two_rank_mesh, [Replicate()]),
        "sharded": DTensor.from_local(GRID.clone(), two_rank_mesh, [Shard(0)]),
    }
    assert tl.diff(tensors["replicated"], GRID).matches and "same as" not in str(tl.tensor(tensors))
    assert "this rank's shard" in " ".join(str(tl.tensor(tensors["sharded"])).split())
    with pytest.raises(tl.UsageError, match="only a shard"):
        tl.diff(tensors["sharded"], GRID)
    log = save_and_load(tensors, tmp_path)
    assert get_values(log[0]) == dict.fromkeys(tensors, GRID.tolist())
    assert list(get_skip_reasons(log)) == ["the other shards of sharded"]
