"""Output formatting for the commands, with the function names of TensorFlow's debugger.

A result renders as HTML in a notebook and as text under `str`; `.lines` contains that text.
"""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from .api.log import Log
from .arrays.tensor import Tensor, to_tensor
from .core.observation import Observation
from .core.view import get_view
from .errors import TensorLogError, UsageError
from .query.ranges import Highlight, parse_ranges
from .query.slices import evaluate_tensor_slice
from .render.display import RenderedOutput
from .render.elements import Element, Paragraph, Span, render_note
from .render.errors import render_error
from .render.number_formatting import TIME_UNITS, bytes_to_readable_str, time_to_readable_str
from .render.results.observation import render_observation_heading
from .render.results.overview import render_next_steps
from .render.screen import screen
from .render.tensors.listing import ELISION_THRESHOLD as DEFAULT_NDARRAY_DISPLAY_THRESHOLD
from .render.tensors.listing import render_listing
from .render.tensors.summary import render_numeric_summary
from .render.tensors.tensor import render_tensor_heading
from .storage.atomic_output import open_atomic_output

__all__ = [
    "DEFAULT_NDARRAY_DISPLAY_THRESHOLD",
    "TIME_UNITS",
    "bytes_to_readable_str",
    "error",
    "format_tensor",
    "get_error_intro",
    "get_run_short_description",
    "get_run_start_intro",
    "numpy_printoptions_from_screen_info",
    "parse_ranges_highlight",
    "time_to_readable_str",
]

_UNLIMITED_WIDTH = 1 << 30


def numpy_printoptions_from_screen_info(screen_info: Mapping[str, int] | None) -> dict[str, int]:
    return {"linewidth": screen_info["cols"]} if screen_info and "cols" in screen_info else {}


def parse_ranges_highlight(ranges_string: str | None) -> Highlight | None:
    """Return an element-wise predicate for the ranges, or None if `ranges_string` is blank."""
    return Highlight(ranges) if (ranges := parse_ranges(ranges_string or "")) else None


def format_tensor(
    tensor: Any,
    tensor_name: str | None = None,
    np_printoptions: Mapping[str, Any] | None = None,
    print_all: bool = False,
    tensor_slicing: str | None = None,
    highlight_options: Highlight | None = None,
    include_numeric_summary: bool = False,
    write_path: str | PathLike[str] | None = None,
) -> RenderedOutput:
    """Render the name, dtype and values of a sliced array. Statistics include elided values."""
    sliced_tensor = to_tensor(tensor, tensor_name)
    sliced_tensor = (
        evaluate_tensor_slice(sliced_tensor, tensor_slicing) if tensor_slicing else sliced_tensor
    )
    options = {"linewidth": screen.columns, **(np_printoptions or {})}
    elements = render_tensor_heading(sliced_tensor, highlight_options)
    if include_numeric_summary:
        elements += render_numeric_summary(sliced_tensor)
    if sliced_tensor.array.size:
        elements += render_listing(sliced_tensor, options, highlight_options, list_all=print_all)
    if write_path:
        elements += [save_npy(sliced_tensor, write_path)]
    return RenderedOutput(elements, options["linewidth"])


def save_npy(tensor: Tensor, path: str | PathLike[str]) -> Element:
    array = tensor.array
    if np.ma.is_masked(array) or array.dtype.hasobject:
        raise UsageError("A .npy file cannot store masked values or Python objects.")
    with open_atomic_output(path, tensor.origin.real_paths) as file:
        np.save(file, np.asarray(array), allow_pickle=False)
    return render_note(
        f"Saved {bytes_to_readable_str(array.nbytes, include_b=True)} of values to {path}."
    )


def error(msg: str) -> RenderedOutput:
    """Render `msg` as one red line."""
    return RenderedOutput([Paragraph([[Span(f"ERROR: {msg}", "red")]])], _UNLIMITED_WIDTH)


def get_run_short_description(observation: Observation) -> str:
    """Return an observation's index, context, id and score as one line."""
    return str(RenderedOutput([render_observation_heading(observation)], _UNLIMITED_WIDTH))


def get_run_start_intro(log: Log) -> RenderedOutput:
    """Render the suggested next steps of a log's overview."""
    return RenderedOutput([render_next_steps(get_view(log))])


def get_error_intro(tf_error: TensorLogError) -> RenderedOutput:
    """Render an error as a notebook displays it, with its suggestions."""
    return RenderedOutput(render_error(tf_error), _UNLIMITED_WIDTH)
