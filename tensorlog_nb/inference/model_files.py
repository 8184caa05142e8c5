"""What all readers of ONNX and LiteRT files share."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import numpy as np

from ..errors import UsageError
from ..redaction import redact_home
from ..text_formatting import truncate_text

_stderr_lock = threading.Lock()


class NotAModelError(UsageError):
    """The path is not that of a model, though it may be that of a log."""


class ModelPort(NamedTuple):
    """An input or an output of a model. A dynamic axis has the length -1."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scale: float = 0
    zero_point: int = 0
    """With a nonzero `scale`, the integer q represents `(q - zero_point) * scale`."""


def detect_model_format(name: str, header: bytes) -> Literal["litert", "onnx"]:
    if header[4:8] == b"TFL3":
        return "litert"
    # An ONNX model begins with its IR version, which is field 1 of a protobuf message.
    if header.startswith(b"\x08"):
        return "onnx"
    raise NotAModelError(f"{name} is neither a TensorFlow Lite model nor an ONNX model.")


def format_runtime_error(error: Exception) -> str:
    return truncate_text(redact_home(" ".join(str(error).split())), 300)


@contextmanager
def suppress_stderr() -> Iterator[None]:
    """Redirect file descriptor 2, to which LiteRT logs with no option to disable it."""
    with _stderr_lock, open(os.devnull, "wb") as null_device:  # noqa: PTH123
        saved_descriptor = os.dup(2)
        try:
            os.dup2(null_device.fileno(), 2)
            yield
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)
