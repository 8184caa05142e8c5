"""Results of TensorFlow 2.22.1's debugger and Arm NN 20.08, with their bugs corrected."""

import json
import math
from dataclasses import asdict

import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb import cli_shared, command_parser, source_utils

from ..logs import DATA

ERROR = "an error"
INF = math.inf


def make_interval(*fields):
    return asdict(command_parser.Interval(*fields))


# For each function, in the order of its cases that have a quirk.
CORRECTED_RESULTS = {
    "parse_command": [
        ["pt", "x", "-r", "[[0, 1], [5, 6]]"],
        ["reward"],
        ["lt", "-t", "(1ms, 2ms]"],
    ],
    "extract_output_file_path": [[["pt", "x"], "log.txt"], [["pt", "x", "-a"], "1.txt"]],
    "parse_tensor_name_with_slicing": [["mask", "[0][1]"], ["mask", "[0]"]],
    "validate_slicing_string": [True, True, False, False],
    "evaluate_tensor_slice": [
        {"shape": [], "values": [5]},
        {"shape": [2], "values": [0, 3]},
        {"shape": [3], "values": [3, 4, 5]},
    ],
    "parse_indices": [ERROR, [1, 2], [1, 2]],
    "parse_ranges": [[[-INF, 0]], [[-INF, -1], [1, INF]], [[0, 1e-8]], ERROR],
    "parse_memory_interval": [
        make_interval(0, True, 10 << 20, False),
        make_interval(0, True, 1024, True),
        make_interval(1024, True, INF, False),
        make_interval(1024, False, INF, False),
    ],
    "parse_time_interval": [
        make_interval(0, True, 3e6, False),
        make_interval(0, True, 40, True),
        make_interval(0.5, False, INF, False),
    ],
    "parse_readable_size_str": [4096, 12, 1 << 40, ERROR],
    "parse_readable_time_str": [1001, 0.5, 2, 120e6],
    "bytes_to_readable_str": ["1.00M", "1.00T"],
    "time_to_readable_str": ["1ms", "1s", "3600s", "-1.5ms"],
    "numeric_summary": [{"std": 0.5}, {"mean": 3e38, "std": 0}],
    "is_extension_uncompiled_python_source": [False, False, False],
    "highlight_count": [{"highlighted": n, "total": n} for n in (2, 0, 1)],
}


def decode_floats(value):
    if isinstance(value, dict):
        return {key: decode_floats(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(decode_floats, value))
    return float(value) if value in ("inf", "-inf", "nan") else value


def evaluate_tensor_slice(shape, text):
    result = command_parser.evaluate_tensor_slice(np.arange(math.prod(shape)).reshape(shape), text)
    return {"shape": result.shape, "values": result.ravel().tolist()}


def numeric_summary(values, dtype):
    array = np.array(values, dtype)
    text = str(cli_shared.format_tensor(array, "x", {}, include_numeric_summary=True))
    return None if "no numeric summary" in text else tl.tensor(array).summary().to_dict()


def highlight_count(values, ranges, dtype):
    options = cli_shared.parse_ranges_highlight(ranges)
    lines = cli_shared.format_tensor(np.array(values, dtype), "x", highlight_options=options).lines
    matches = (line.split() for line in lines if "highlighted" in line)
    return next(({"highlighted": int(match[0]), "total": int(match[2])} for match in matches), None)


def dequantize(value, scale, offset, dtype):
    return float(tl.tensor(np.array(value, dtype)).dequantize(scale, offset))


def quantize(value, scale, offset, dtype):
    return int(tl.tensor(value).quantize(scale, offset, dtype))


def iter_cases(name):
    for function, function_cases in decode_floats(json.loads((DATA / name).read_text()))[
        "cases"
    ].items():
        corrections = iter(CORRECTED_RESULTS.get(function, []))
        for case in function_cases:
            expected = case.get("result", ERROR)
            if "quirk" in case:
                correction = next(corrections)
                expected = expected | correction if function == "numeric_summary" else correction
            yield function, case["args"], case["kwargs"], expected


ARMNN = list(iter_cases("armnn.json"))
TEXTS = [case[1:] for case in ARMNN if case[0] == "dequantized_text"]
VALUES = [*iter_cases("tfdbg.json"), *(case for case in ARMNN if case[0] != "dequantized_text")]


@pytest.mark.parametrize(("name", "args", "kwargs", "expected"), VALUES)
def test_result_matches_reference(name, args, kwargs, expected):
    function = (vars(command_parser) | vars(cli_shared) | vars(source_utils) | globals())[name]
    if expected == ERROR:
        with pytest.raises((tl.TensorLogError, TypeError)):
            function(*args, **kwargs)
        return
    result = json.loads(json.dumps(function(*args, **kwargs), default=asdict))
    assert result == (pytest.approx(expected) if name == "numeric_summary" else expected)


@pytest.mark.parametrize(("args", "kwargs", "expected"), TEXTS)
def test_armnn_text_matches_reference(args, kwargs, expected, tmp_path, capsys):
    value, scale, offset = args
    path = tmp_path / "out.txt"
    printer = tl.TensorPrinter("out:0", scale=scale, offset=offset, path=path, dequantize=True)
    printer(np.array([value], **kwargs))
    assert capsys.readouterr().out == f"out:0: {expected['console']} \n"
    assert path.read_text() == f"out:0: {expected['file']} "
