"""Parsers for typed commands, with the function names of TensorFlow's debugger.

Text is parsed, never evaluated. Invalid input raises a `TensorLogError` that marks its position.
"""

from .cli.arguments import get_print_tensor_argparser
from .query.command_tokenizer import AppendPath, extract_output_file_path, parse_command
from .query.ranges import parse_ranges
from .query.slices import (
    evaluate_tensor_slice,
    parse_indices,
    parse_slice,
    parse_tensor_name_with_slicing,
    validate_slicing_string,
)
from .query.units import (
    Interval,
    parse_memory_interval,
    parse_readable_size_str,
    parse_readable_time_str,
    parse_time_interval,
)

__all__ = [
    "AppendPath",
    "Interval",
    "evaluate_tensor_slice",
    "extract_output_file_path",
    "get_print_tensor_argparser",
    "parse_command",
    "parse_indices",
    "parse_memory_interval",
    "parse_ranges",
    "parse_readable_size_str",
    "parse_readable_time_str",
    "parse_slice",
    "parse_tensor_name_with_slicing",
    "parse_time_interval",
    "validate_slicing_string",
]
