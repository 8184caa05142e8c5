"""Arm NN's layer dumps, printed tensors and quantization scales."""

import json
import lzma

import numpy as np
import pytest

import tensorlog_nb as tl

from ..logs import load_without_warnings
from ..tools import get_html_text

SCALES = tl.sample("armnn-uint8.csv")


def read_sample_lines(name):
    return lzma.decompress(tl.sample(name).read_bytes()).splitlines(keepends=True)


def list_layers(log):
    return [(name, tensor.tolist()) for step in log for name, tensor in step.items()]


def get_scales(log):
    return {name: (info.scale, info.offset) for name, info in log.metadata.features.items()}


@pytest.mark.parametrize(("name", "dtype"), [("armnn-float", "f4"), ("armnn-uint8", "u1")])
def test_dump_values_match_its_json(name, dtype):
    log, records = tl.load(tl.sample(name)), map(json.loads, read_sample_lines(name))
    assert list_layers(log) == [
        (r["layerName"], np.array(r["data"], dtype).tolist()) for r in records
    ]
    assert len(log) == 3 and {spec.dtype for spec in log.features.values()} == {np.dtype(dtype)}


def test_first_nan_is_attributed_to_its_layer():
    assert "block2/conv" in tl.load(tl.sample("armnn-nan")).check().serious[0].title


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_interleaved_output_is_ignored(end):
    lines = [b"Info: ArmNN v33.1.0\n"] * 100
    for line in read_sample_lines("armnn-uint8"):
        lines += [b"01-04 12:00:00.1 I " + line, b"softmax: 1 2 3 \n", b"Info: {\xff} 0.3 ms\n"]
    log = load_without_warnings(b"".join(lines).replace(b"\n", end))
    assert (
        list_layers(log) == list_layers(load_without_warnings("armnn-uint8")) and not log.problems
    )


def test_interrupted_line_is_reported():
    lines = read_sample_lines("armnn-uint8")
    lines[12] = lines[12][:300] + b"Warning: slow\n" + lines[12][300:]
    log = load_without_warnings(b"".join(lines))
    assert "'block2/conv' is truncated. The 1 observation before it" in str(*log.problems)
    assert [len(step) for step in log] == [9, 8, 9]


def test_per_layer_files_merge_into_inferences(tmp_path):
    for index, line in enumerate(read_sample_lines("armnn-float")[:18]):
        path = tmp_path / f"run{index // 9}" / f"{json.loads(line)['layerName']}.numpy"
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(line)
    original = load_without_warnings("armnn-float")
    assert (
        list_layers(tl.load(tmp_path)) == list_layers(original[:2])
        and len(tl.load(tmp_path / "run1")) == 1
    )
    assert list(tl.load(tmp_path / "run0/pool.numpy").features) == ["pool"]


def test_layer_names_slots_and_dtypes_are_inferred():
    def format_layer_line(guid, name, slot, data):
        prefix = f'{{ "layerGuid": {guid}, "layerName": "{name}", "outputSlot": {slot}, '
        return f'{prefix}"shape": [2], "min": 0, "max": 0, "data": [{data}] }}\n'

    text = (
        format_layer_line(1, 'a"b', 0, "-128, 5")
        + format_layer_line(1, 'a"b', 1, "0, 127")
        + format_layer_line(2, "", 0, "1, 70000")
    )
    log = load_without_warnings((text + format_layer_line(3, "x", 0, "-nan(ind), 1e+06")).encode())
    types = {name: spec.dtype.name for name, spec in log.features.items()}
    assert types == {'a"b': "int8", 'a"b:1': "int8", "layer 2": "int32", "x": "float32"}


def test_printer_output_round_trips(tmp_path, capsys):
    grid, int64_values = np.float32([[7.25, -1], [np.inf, 0]]), np.array([2**63 - 1, -1])
    for _ in range(2):
        print("Info: Number of inputs: 1")
        tl.TensorPrinter("out:0", path=tmp_path / "out.txt")(grid)
        tl.TensorPrinter("ids")(int64_values)
    printed_bytes = capsys.readouterr().out.encode()
    expected = [("out:0", grid.ravel().tolist()), ("ids", int64_values.tolist())]
    assert list_layers(load_without_warnings(printed_bytes)) == expected * 2
    assert list_layers(tl.load(tmp_path / "out.txt")) == expected[:1]
    assert list_layers(load_without_warnings(b"out: 1 2\nloss: 0.5")) == [
        ("out", [1, 2]),
        ("loss", [0.5]),
    ]
    assert tl.diff(grid, tmp_path / "out.txt").matches
    with pytest.raises(tl.NotALogError, match="is text"):
        load_without_warnings(b"epochs: 10\nrate: 0.1\nseed: " + b"1" * 500_000 + b"!")


@pytest.mark.parametrize(
    "text",
    [
        "pool,0.5,3\n",
        "\ufeffName; Scale; Zero point\r\npool; 0,5; 3\r\n;;\r\n",
        'My scales\n\noffset\tnote\tscale\tlayer\n3.0\ta, b\t5e-1\t"pool"',
    ],
)
def test_scale_file_dialects_are_parsed(text, tmp_path):
    (tmp_path / "scales").write_bytes(text.encode())
    log = load_without_warnings("armnn-uint8").with_quantization(tmp_path / "scales")
    assert get_scales(log) == {"pool": (0.5, 3)}


@pytest.mark.parametrize("suffix", ["log", "npz", "parquet"])
def test_scales_are_saved_with_the_log(suffix, tmp_path):
    log = load_without_warnings("armnn-uint8").with_quantization(SCALES)
    log[1:].save(tmp_path / f"x.{suffix}")
    assert get_scales(tl.load(tmp_path / f"x.{suffix}")) == get_scales(log)
    assert get_scales(log)["logits"] == (0.03125, 128) and "0.03125" in get_html_text(
        log[0]["logits"]
    )


@pytest.mark.parametrize(
    ("name", "scales", "message"),
    [
        ("armnn-uint8", {"pol": (1, 0), "image": (1, 0)}, "Did you mean 'pool'"),
        ("armnn-uint8", {"pool": (0, 0)}, "'pool': scale must be finite and nonzero"),
        ("armnn-uint8", {"pool": (1, 0.5)}, "offset must be an integer"),
        ("armnn-uint8", {"pool": ([1, 2], 0)}, "must map to a pair"),
        ("armnn-uint8", tl.sample("kernels.cpp"), "line 1: .* is not a name, a scale"),
        ("armnn-float", SCALES, "'image': Only integers"),
    ],
)
def test_invalid_scales_raise(name, scales, message):
    with pytest.raises(tl.TensorLogError, match=message):
        load_without_warnings(name).with_quantization(scales)


def test_scale_without_a_name_raises(tmp_path):
    (path := tmp_path / "scales.csv").write_text("name,scale,offset\n,0.5,0\n,0.25,0\n")
    with pytest.raises(tl.UsageError, match="line 2: the name is empty"):
        load_without_warnings("armnn-uint8").with_quantization(path)
