from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tensorlog_nb as tl
from tensorlog_nb import cli_shared, command_parser
from tensorlog_nb.arrays.axes import format_subscript
from tensorlog_nb.query.ranges import parse_quantization

PARSERS = [getattr(command_parser, name) for name in command_parser.__all__ if "parse_" in name]
PARSERS += [parse_quantization]


@given(st.text("[](),:.-+ \"'<>=019einfkms²٣", max_size=20))
def test_parse_error_is_one_line_with_marked_span(text):
    for parse in PARSERS:
        try:
            parse(text)
        except tl.TensorLogError as error:
            assert "‹" in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("unit", ["[", "(", "1", "1,", " ", '"', "[[1, 2], ", "e"])
def test_parsers_handle_long_input(unit):
    for parse in PARSERS:
        with suppress(tl.TensorLogError):
            assert parse(unit * 20_000) is not None


@given(basic_indices((3, 4, 5)).filter(lambda key: key != ()))
def test_slice_matches_numpy(key):
    array = np.arange(60).reshape(3, 4, 5)
    text = format_subscript(key if isinstance(key, tuple) else (key,))
    assert np.array_equal(command_parser.evaluate_tensor_slice(array, text), array[key])


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('where "a > b"', (["where", "a > b"], None)),
        ("info -c f<int>", (["info", "-c", "f<int>"], None)),
        ("list --size >=1k >'a b'", (["list", "--size", ">=1k"], "a b")),
        ("print it's > it's.txt", (["print", "it's"], "it's.txt")),
    ],
)
def test_redirect_is_detected_outside_quotes_and_intervals(line, expected):
    assert command_parser.extract_output_file_path(command_parser.parse_command(line)) == expected


def test_print_parser_has_tfdbg_defaults():
    arguments = command_parser.get_print_tensor_argparser("").parse_args(["x[0]"])
    assert vars(arguments) == {"tensor_name": "x[0]", "number": -1, "ranges": ""} | {
        "print_all": False,
        "numeric_summary": False,
        "write_path": "",
    }


@pytest.mark.parametrize(
    ("values", "ranges", "inside"),
    [
        (np.int64([2**60, 2**60 + 1]), f"[{2**60 + 1}, inf]", [False, True]),
        (np.int64([2**60, 2**60 + 1]), f"[0, {2**60}.0]", [True, False]),
        (np.uint8([0, 255]), "[-1.5, 1000]", [True, True]),
        (np.float16([1, np.inf]), "[0, 1e9]", [True, False]),
        (np.array([False, True]), "[0.5, 1e30]", [False, True]),
        (np.ma.array([1, 1], mask=[1, 0]), "[1, 1]", [False, True]),
    ],
)
def test_ranges_compare_exactly(values, ranges, inside):
    assert cli_shared.parse_ranges_highlight(ranges)(values).tolist() == inside


def test_intro_helpers_match_log_display():
    log = tl.load(tl.sample())
    assert str(cli_shared.get_run_start_intro(log)) in repr(log)
    assert cli_shared.get_run_short_description(log[45]).endswith("id 45 · reward 547")
    error = tl.TensorLogError("Wrong.", "Try this.", "Or this.")
    assert cli_shared.get_error_intro(error).lines == ["TensorLogError: Wrong.", *error.next_steps]
    assert cli_shared.error("no\x1b").lines == ["ERROR: no\\x1b"]
