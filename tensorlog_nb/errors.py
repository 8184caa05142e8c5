"""The package's exceptions. Each message states the cause and is safe to print."""

import importlib
import operator
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .frontend import load_frontend
from .text_formatting import escape_unprintable, find_close_matches, format_count, truncate_text

# pyproject.toml installs nothing for these extras on later versions.
_PYTHON_3_14_EXTRAS = ("litert", "onnx")


class TensorLogError(Exception):
    """Base class of every error about input: a file, a name, a slice or a command."""

    def __init__(self, message: str, *next_steps: str) -> None:
        super().__init__(message, *next_steps)
        self.message = message
        self.next_steps = next_steps

    def __str__(self) -> str:
        return " ".join(map(escape_unprintable, (self.message, *self.next_steps)))

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython shows instead of a traceback. Run All still stops."""
        return load_frontend().format_traceback(self)


class NotALogError(TensorLogError, ValueError):
    """The input is not a log in any supported format."""


class UnreadableError(TensorLogError, OSError):
    """Reading a file failed with an operating system error."""


class LogNotFoundError(TensorLogError, FileNotFoundError):
    """The path does not exist."""


class LogChangedError(TensorLogError):
    """The file changed after it was indexed."""


class WriteError(TensorLogError):
    """A file could not be written, and is unchanged."""


class MissingExtraError(TensorLogError, ImportError):
    """An optional dependency is not installed."""


class CaptureError(TensorLogError):
    """The compiler failed, could not be started, or never queried the advisor."""


class NeverAskedError(CaptureError):
    """The compile succeeded, but the advisor's pass did not run."""


class NonFiniteError(TensorLogError, FloatingPointError):
    """`tl.watch(on_nan="raise")` detected a NaN. The message is the finding."""


class UsageError(TensorLogError, ValueError):
    """An argument or a command is invalid."""


class OutOfRangeError(TensorLogError, IndexError):
    """An index is out of range, or has the wrong type or shape."""


class UnknownNameError(TensorLogError, KeyError):
    """No feature, context or other named object has this name."""

    @classmethod
    def from_known_names(cls, kind: str, name: str, known_names: Iterable[str]) -> UnknownNameError:
        names = list(known_names)
        suggestions = find_close_matches(name, names)
        name_list = ", ".join(
            repr(truncate_text(known_name)) for known_name in suggestions or names[:5]
        )
        suffix = ", …" if len(names) > 5 else "."
        next_step = (
            f"Did you mean {name_list}?"
            if suggestions
            else f"Available names: {name_list or 'none'}{suffix}"
        )
        return cls(f"No {kind} is named {truncate_text(name)!r}.", next_step)


@dataclass(frozen=True)
class Problem:
    """The reason that reading stopped. `byte_offset` counts decompressed bytes.

    >>> import io, warnings
    >>> with warnings.catch_warnings(action="ignore"):
    ...     cut = tl.load(io.BytesIO(tl.sample("inline").read_bytes()[:-5]))
    >>> cut.problems[0].truncated, cut.problems[0].observations_before
    (True, 64)
    """

    path: str
    byte_offset: int
    context: str | None
    cause: str
    observations_before: int
    truncated: bool

    @property
    def location(self) -> str:
        """The file, byte offset and context, as text."""
        context = "" if self.context is None else f", context {truncate_text(self.context)!r}"
        return f"{self.path}, byte {self.byte_offset}{context}"

    @property
    def intact_summary(self) -> str:
        """A sentence that states how many observations were read."""
        if not self.observations_before:
            return "No observation comes before it."
        verb = "is" if self.observations_before == 1 else "are"
        return (
            f"The {format_count(self.observations_before, 'observation')} before it {verb} intact."
        )

    def __str__(self) -> str:
        if not (self.byte_offset or self.truncated) and self.path in self.cause:
            return escape_unprintable(f"{self.cause}.")
        return escape_unprintable(f"{self.location}: {self.cause}. {self.intact_summary}")

    def to_error(self, *next_steps: str) -> DamagedLogError:
        """Return the exception for this problem, with `next_steps` appended."""
        error_type = TruncatedLogError if self.truncated else DamagedLogError
        error = error_type(str(self), *next_steps)
        error.problem = self
        return error


class DamagedLogError(TensorLogError, ValueError):
    """Part of a log is corrupt. `problem` has the location, if it is known."""

    problem: Problem | None = None


class TruncatedLogError(DamagedLogError):
    """A log ends in the middle of a record."""


class TensorLogWarning(UserWarning):
    """A log was only partially loaded."""


def validate_integer(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    """Return the argument `name` as an int. Raise `UsageError` unless it is within the bounds."""
    with suppress(TypeError):
        integer = operator.index(value)
        if integer >= minimum and (maximum is None or integer <= maximum):
            return integer
    bounds = f"of at least {minimum:,}" if maximum is None else f"from {minimum:,} to {maximum:,}"
    raise UsageError(f"{name} must be an integer {bounds}, got {value!r}.")


def import_optional_dependency(module: str, extra_name: str = "") -> Any:
    """Import `module`, or raise an error that names the extra which installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        extra_name = extra_name or package.removeprefix("py")
        next_step = f'Install it with: pip install "tensorlog_nb[{extra_name}]"'
        if extra_name in _PYTHON_3_14_EXTRAS and sys.version_info >= (3, 15):
            next_step = f"It has no build for this Python version; use Python 3.14. {next_step}"
        raise MissingExtraError(f"This feature requires {package}.", next_step) from None
    except ImportError as error:
        message = f"This feature requires {package}, which failed to import: {error}."
        raise MissingExtraError(message) from None
