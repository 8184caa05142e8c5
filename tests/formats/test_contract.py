"""Every format yields the intact data and a problem, or raises a clear error."""

import gc
import io
import lzma
import random
import shutil
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorlog_nb as tl
from tensorlog_nb.storage import framing

from ..logs import (
    DATA,
    DUMPS,
    encode_line,
    get_log_path,
    load_without_warnings,
    make_log,
    make_spec,
)
from ..tools import run_tensorlog

FORMATS = ["llvm", "bridge bytes", "bridge json", "trace", "dump"]
CHECKSUMMED = ["trace", "dump"]
TENSOR_FILES = ["npy", "npz", "packed npz", "safetensors", "shard", "layers", "printed"]
TENSOR_FILES += [pytest.param("torch", marks=pytest.mark.slow)]
TENSORS = {"a": np.float32([[1.5, -2], [3, 40]]), "b": np.int16([100, -200, 300])}


def encode_tensor_file(name):
    if name in ("safetensors", "shard"):
        return safetensors.numpy.save(TENSORS)
    if name == "printed":
        return b"a: 1.500000 -2.000000 \nb: 100 -200 \n" * 2
    if name == "layers":
        lines = (
            f'{{ "layerGuid": {guid}, "layerName": "{name}", "outputSlot": 0, '
            f'"shape": {list(array.shape)}, "min": 0, "max": 0, "data": {array.tolist()} }}\n'
            for guid, (name, array) in enumerate(TENSORS.items())
        )
        return "".join(lines).encode() * 2
    file = io.BytesIO()
    if name == "torch":
        torch.save({name: torch.tensor(array) for name, array in TENSORS.items()}, file)
    elif name == "npy":
        np.save(file, TENSORS["a"])
    else:
        (np.savez if name == "npz" else np.savez_compressed)(file, **TENSORS)
    return file.getvalue()


class Sample:
    """A small log of one format, whose bytes can be replaced."""

    def __init__(self, name, directory):
        self.name, self.path = name, directory / "log"
        self.file = self.path
        if name == "dump":
            shutil.copytree(DUMPS["eager"], self.path)
            self.file = next(self.path.glob("*.execution"))
            self.file.write_bytes(self.file.read_bytes()[: self._find_record_end(3)])
        elif name == "trace":
            columns = {"a": np.arange(6) * 99, "b": np.float32(np.arange(12).reshape(6, 2))}
            make_log(columns, scores=range(6), contexts=[("", 2), ("", 0), ("", 4)]).save(
                directory / "x.tfrecord"
            )
            (directory / "x.tfrecord").rename(self.file)
        elif name in (*TENSOR_FILES, "torch"):
            if name == "shard":
                self.path = directory
                self.file = directory / "model-00002-of-00002.safetensors"
                safetensors.numpy.save_file(
                    {"0": np.ones(1)}, directory / "model-00001-of-00002.safetensors"
                )
            self.file.write_bytes(encode_tensor_file(name))
        elif name == "llvm":
            shutil.copy(get_log_path("empty-contexts"), self.file)
        else:
            data = (tl.sample("bridge") if "bytes" in name else DATA / "json.stream").read_bytes()
            self.file.write_bytes(data[: list(framing.iter_message_bounds(data))[3][1]])
        self.data = self.file.read_bytes()

    def _find_record_end(self, count):
        return [end for _, end in framing.iter_records(self.file.read_bytes())][count - 1]

    def load(self, data):
        """Return the log for `data`, or None if loading raises."""
        self.file.write_bytes(data)
        try:
            return load_without_warnings(self.path)
        except tl.TensorLogError:
            return None


@pytest.fixture(params=FORMATS)
def sample(request, tmp_path):
    return Sample(request.param, tmp_path)


def list_steps(log):
    return [{name: step.array(name).tolist() for name in step} for step in log]


@pytest.mark.slow
def test_truncation_at_any_byte_keeps_prefix(sample):
    expected, clean_sizes = list_steps(sample.load(sample.data)), set()
    for size in range(len(sample.data)):
        if (log := sample.load(sample.data[:size])) is None:
            assert size < framing.PREFIX_BYTES
            continue
        assert list_steps(log) == expected[: len(log)]
        assert all(problem.truncated and problem.byte_offset <= size for problem in log.problems)
        clean_sizes |= set() if log.problems else {size}
    assert (
        len(clean_sizes) <= sample.data.count(b"\n") + 1
        if sample.name == "llvm"
        else len(clean_sizes) <= 4
    )


def list_tensors(log):
    return [(index, *item) for index, step in enumerate(list_steps(log)) for item in step.items()]


@pytest.mark.parametrize("name", TENSOR_FILES)
def test_tensor_file_truncated_at_any_byte_keeps_complete_tensors(name, tmp_path):
    """Only text can be truncated undetectably, between two values."""
    sample = Sample(name, tmp_path)
    expected, clean_sizes = list_tensors(sample.load(sample.data)), []
    assert len(expected) == {"npy": 1, "shard": 3, "layers": 4, "printed": 4}.get(name, 2)
    assert list_tensors(sample.load(lzma.compress(sample.data))) == expected
    for size in range(1, len(sample.data)):
        if (log := sample.load(sample.data[:size])) is None:
            continue
        if name == "printed" and (sample.data[size - 1] == 32 or size < sample.data.index(b"\n")):
            # The printer's own files end like this, with their last space or without it.
            continue
        assert list_tensors(log) == expected[: len(list_tensors(log))]
        if not log.problems:
            clean_sizes.append(size)
    assert len(clean_sizes) <= {"layers": 6, "printed": 9}.get(name, 0)


@pytest.mark.parametrize("name", TENSOR_FILES)
def test_corrupt_tensor_file_loads_or_raises(name, tmp_path):
    sample, generator, loaded_count = Sample(name, tmp_path), random.Random(0), 0
    expected = list_tensors(sample.load(sample.data))
    for _ in range(150):
        data = bytearray(sample.data)
        data[generator.randrange(len(data))] ^= generator.randrange(1, 256)
        if (log := sample.load(bytes(data))) is not None:
            loaded_count += 1
            assert (
                "Cannot be shown" not in repr(log) and len(list_tensors(log)) <= len(expected) + 1
            )
            if "npz" in name:
                assert list_tensors(log) == expected or log.problems
    assert loaded_count > 5


def test_random_corruption_loads_or_raises(sample):
    expected, generator = list_steps(sample.load(sample.data)), random.Random(0)
    for _ in range(150):
        data = bytearray(sample.data)
        data[generator.randrange(len(data))] ^= generator.randrange(1, 256)
        if (log := sample.load(bytes(data))) is not None:
            assert "Cannot be shown" not in repr(log) and len(list_steps(log)) <= len(expected)
            if sample.name in CHECKSUMMED:
                assert log.problems and list_steps(log) == expected[: len(log)]


@pytest.mark.parametrize("length", [2**29, 2**40, 2**56 - 1])
def test_huge_length_allocates_nothing(sample, length):
    tail = length.to_bytes(8, "little")
    if sample.name == "llvm":
        tail = encode_line(features=[make_spec("x", "uint8", [length])]) + encode_line(
            observation=0
        )
    elif sample.name in CHECKSUMMED:
        tail += framing._compute_checksum(tail)
    count = len(sample.load(sample.data))
    tracemalloc.start()
    log = sample.load(sample.data + tail + b"{}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(log) == count and len(log.problems) == 1 and peak < 20e6


def test_empty_and_compressed_files_load(sample):
    expected = list_steps(sample.load(sample.data))
    assert list_steps(sample.load(lzma.compress(sample.data))) == expected
    assert "No observations" in repr(sample.load(b""))


@pytest.mark.parametrize("name", ["bridge bytes", "bridge json", "trace"])
def test_uncached_batches_are_decoded_again(name, tmp_path, monkeypatch):
    sample = Sample(name, tmp_path)
    expected = list_steps(sample.load(sample.data))
    monkeypatch.setattr("tensorlog_nb.formats.batches.BATCH_BYTES", 50)
    monkeypatch.setattr("tensorlog_nb.storage.content.CACHE_BYTES", 0)
    assert list_steps(sample.load(sample.data * 3)) == expected * 3


@pytest.mark.parametrize(
    "source",
    [*map(tl.sample, ["bridge", "evict-trace", "armnn-float"]), *DUMPS.values(), "checkpoints"],
    ids=lambda path: Path(path).name,
)
def test_all_operations_support_every_format(source, tmp_path):
    if source == "checkpoints":
        (source := tmp_path / source).mkdir()
        for name in "npz", "safetensors":
            (source / name).write_bytes(encode_tensor_file(name))
    log = tl.load(source)
    results = [log, log[-1], log.check(), log.describe(), log.contexts, tl.compare(log, log[1:])]
    results += [tl.diff(log, log[::-1])]
    results += [log[name] for name in log.features]
    assert not any("Cannot be shown" in result._repr_html_() for result in results)
    browser = log.browse(1)
    assert "Observation 1 of" in repr(browser)
    browser.close()
    for suffix in "parquet", "csv", "html", "log":
        log.save(tmp_path / f"out.{suffix}")
    assert str(list_steps(tl.load(tmp_path / "out.log"))) == str(list_steps(log))
    assert run_tensorlog("dump", source).stdout.count("observation: ") == len(log)


@pytest.mark.parametrize("name", ["bridge bytes", "bridge json", "trace"])
def test_batch_buffers_are_freed_without_garbage_collection(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.formats.batches.BATCH_BYTES", 5000)
    sample = Sample(name, tmp_path)
    sample.load(sample.data)
    gc.collect()
    gc.disable()
    try:
        log = sample.load(sample.data * (100_000 // len(sample.data)))
        block = weakref.ref(log._view.log_index.blocks[0])
        assert len(log._view.log_index.blocks) > 10
        del log
        assert block() is None
    finally:
        gc.enable()
