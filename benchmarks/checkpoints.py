"""Checkpoints

The weights have the shapes of GPT-2's layers. In the second table, each call is timed once,
including loading. The browser's is the kernel's share, and the executable's includes starting
Python.
"""

import gguf
import lovely_tensors
import ml_dtypes
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch.distributed import checkpoint

import tensorlog_nb as tl

from .interfaces import INTERFACE_COLUMNS, measure_interfaces
from .measure import (
    format_ms,
    format_peer_time,
    measure_medians,
    measure_peak_megabytes,
    print_table,
)

LAYER_SHAPES = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}


def run(logs):
    directory = logs.temporary_directory
    columns = ["dtype", "size", "our overview", "safetensors and lovely-tensors"]
    columns += [f"peak memory of {call}" for call in ("the overview", "`describe`", "`log[0]`")]
    rows = (_measure_safetensors(directory, name) for name in ("float32", "bfloat16"))
    print_table("safetensors", columns, rows)
    writers = {"GGUF, Q8_0": _write_gguf, "distributed, float32": _write_distributed}
    rows = (
        [name, f"{7 * layer_count} million", *measure_interfaces(write(directory, layer_count))]
        for name, write in writers.items()
        for layer_count in (2, 20)
    )
    print_table("GGUF and distributed checkpoints", ["format", "values", *INTERFACE_COLUMNS], rows)


def _make_layers(layer_count, convert):
    """Return the parameters of identical layers, by name. `convert` is applied to each weight."""
    normal, layer = np.random.default_rng(0).standard_normal, {}
    for name, shape in LAYER_SHAPES.items():
        layer[f"{name}.weight"] = convert(normal(shape, np.float32))
    return {f"h.{index}.{name}": layer[name] for index in range(layer_count) for name in layer}


def _write_gguf(directory, layer_count):
    writer = gguf.GGUFWriter(path := directory / f"{layer_count}.gguf", "gpt2")
    quantization = gguf.GGMLQuantizationType.Q8_0
    for name, data in _make_layers(layer_count, lambda x: gguf.quantize(x, quantization)).items():
        writer.add_tensor(name, data, raw_dtype=quantization)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _write_distributed(directory, layer_count):
    writer = checkpoint.FileSystemWriter(
        path := directory / str(layer_count), thread_count=4, sync_files=False
    )
    checkpoint.save(
        _make_layers(layer_count, torch.from_numpy), storage_writer=writer, no_dist=True
    )
    return path


def _measure_safetensors(directory, dtype_name):
    dtype, path = (
        np.dtype(getattr(ml_dtypes, dtype_name, dtype_name)),
        directory / f"{dtype_name}.safetensors",
    )
    embedding = np.random.default_rng(1).standard_normal((50257, 768), np.float32).astype(dtype)
    layers = _make_layers(12 if dtype.itemsize == 4 else 30, lambda x: x.astype(dtype))
    safetensors.numpy.save_file({"embedding": embedding, **layers}, path)

    def summarize_with_peers():
        return [str(lovely_tensors.lovely(t)) for t in safetensors.torch.load_file(path).values()]

    our_time, peer_time = measure_medians(
        lambda: tl.load(path)._repr_mimebundle_(), summarize_with_peers, rounds=3
    )
    load_code = f"import tensorlog_nb as tl; log = tl.load({str(path)!r}); "
    peaks = (
        measure_peak_megabytes(f"{load_code}repr({expression})")
        for expression in ("log", "log.describe()", "log[0]")
    )
    return (
        dtype_name,
        f"{path.stat().st_size / 1e6:.0f} MB",
        format_ms(our_time),
        format_peer_time(peer_time, our_time),
        *(f"{peak:.0f} MB" for peak in peaks),
    )
