"""Serving a compiler that uses ML-Compiler-Bridge's pipes, in bytes mode or JSON mode."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...core.observation import Observation
from ...core.view import View
from ...errors import CaptureError, UsageError
from ...formats.bridge.bytes_mode import has_header_prefix
from ...formats.bridge.messages import parse_message, read_body
from ...storage.failures import MalformedDataError, TruncatedDataError
from ...storage.framing import frame_message
from ...text_formatting import truncate_text
from ..arguments import CompilerCommand, OutputPath
from .capture_file import CaptureFile
from .channel import CompilerChannel, parse_command
from .decision import PendingObservation


def serve_bridge(
    command: CompilerCommand,
    policy: Callable[[Observation], Any],
    out: OutputPath,
    pipe_base: OutputPath,
    timeout: float | None,
) -> View:
    argv, capture_file = parse_command(command), CaptureFile(out, "bridge.stream")
    if pipe_base is None and not any("{base}" in argument for argument in argv):
        raise UsageError(
            "command must contain {base} where it names its pipes, unless base is given."
        )
    channel = CompilerChannel(
        lambda name, _: [argument.replace("{base}", name) for argument in argv], timeout, pipe_base
    )
    try:
        _exchange_messages(channel, policy, capture_file)
        if not capture_file.is_started:
            raise CaptureError(f"{argv[0]} sent no message.", "Check the name of its pipes.")
        return capture_file.finalize_log()
    except BaseException as error:
        capture_file.add_partial_path_note(error)
        raise
    finally:
        channel.close()
        capture_file.close()


def _exchange_messages(
    channel: CompilerChannel, policy: Callable[[Observation], Any], capture_file: CaptureFile
) -> None:
    for message_index in itertools.count():
        if not (prefix := channel.stream.read(8)):
            break
        try:
            header, record = parse_message(body := read_body(channel.stream, prefix))
        except MalformedDataError as error:
            if isinstance(error, TruncatedDataError) and not channel.stream.read(1):
                channel.check_exit()
            raise CaptureError(f"Cannot parse message {message_index}: {error}.") from None
        capture_file.write(prefix + body)
        action = policy(PendingObservation(header, "", "", message_index, record))
        channel.send_reply(
            frame_message(_encode_reply(action, is_bytes_mode=has_header_prefix(body)))
        )
    channel.check_exit()


def _encode_reply(action: Any, *, is_bytes_mode: bool) -> bytes:
    values = _to_nested_numbers(action)
    if is_bytes_mode:
        return _pack_values(list(_iter_leaves(values)), action)
    try:
        return json.dumps({"out": values}, allow_nan=False, default=np.ndarray.tolist).encode()
    except ValueError:
        raise UsageError(
            f"JSON has no NaN or infinity, so it cannot encode {_format_action(action)}."
        ) from None


def _to_nested_numbers(action: Any) -> Any:
    """Convert `action` to nested lists of Python numbers and of typed arrays."""
    if isinstance(action, list | tuple | range):
        return list(map(_to_nested_numbers, action))
    if isinstance(action, int | float) and not isinstance(action, np.generic):
        return action
    if (array := np.asarray(action)).dtype.kind not in "biuf":
        raise UsageError(f"A reply must be a number or an array, got {_format_action(action)}.")
    return array


def _iter_leaves(values: Any) -> Iterator[Any]:
    if isinstance(values, list):
        for element in values:
            yield from _iter_leaves(element)
    else:
        yield values


def _pack_values(leaves: list[Any], action: Any) -> bytes:
    """Encode `leaves` in their widest dtype, since the compiler reads values of one type.

    Python numbers alone become int32 or float32, as in the Bridge's own Python side.
    """
    dtypes = {leaf.dtype for leaf in leaves if isinstance(leaf, np.ndarray)}
    if any(isinstance(leaf, float) for leaf in leaves):
        dtypes.add(np.dtype(np.float32))
    elif not dtypes:
        dtypes.add(np.dtype(np.int32))
    dtype = np.result_type(*dtypes).newbyteorder("=")
    if not all(_is_representable(leaf, dtype) for leaf in leaves):
        raise UsageError(
            f"The reply {_format_action(action)} is not representable as {dtype}.",
            "Return the type that the compiler reads, as in np.int64(x) or ctypes.c_double(x).",
        )
    return b"".join(np.asarray(leaf, dtype).tobytes() for leaf in leaves)


def _is_representable(leaf: Any, dtype: np.dtype[Any]) -> bool:
    """Return whether `leaf` survives conversion. A float may round, but not to 0 or infinity."""
    with np.errstate(all="ignore"):
        try:
            converted_leaf = np.asarray(leaf).astype(dtype)
        except OverflowError:
            return False
    if isinstance(leaf, float):
        return math.isinf(converted_leaf) == math.isinf(leaf) and bool(converted_leaf) == bool(leaf)
    return np.asarray(leaf).dtype.kind == "f" or bool(
        converted_leaf.tolist() == np.asarray(leaf).tolist()
    )


def _format_action(action: Any) -> str:
    return truncate_text(repr(action))
