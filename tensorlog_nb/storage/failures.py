"""The internal read errors that all formats share."""

from ..errors import DamagedLogError, Problem
from ..text_formatting import truncate_text

MAX_RECORD_BYTES = 1 << 30


class MalformedDataError(Exception):
    """The bytes violate the format. A caller that knows the offset makes it a `Problem`."""

    def to_problem(
        self, path: str, byte_offset: int, context: str | None, intact_count: int
    ) -> Problem:
        return Problem(
            path,
            byte_offset,
            context,
            str(self),
            intact_count,
            isinstance(self, TruncatedDataError),
        )

    def copy_without_traceback(self) -> MalformedDataError:
        """Return a copy, since a traceback keeps the reader's buffers alive."""
        return type(self)(*self.args)


class TruncatedDataError(MalformedDataError):
    """The data ends inside a record."""


class CorruptStreamError(OSError):
    """A member fails to decode or fails its checksum, so any of its bytes may be wrong."""


def check_size(description: str, size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise MalformedDataError(f"{description} exceeds the limit of {MAX_RECORD_BYTES >> 30} GiB")


def make_corrupt_file_error(name: str, format_name: str, error: Exception) -> DamagedLogError:
    """Return the error for an unreadable file, with the first line of `error`."""
    reason = truncate_text(str(error).partition("\n")[0].rstrip("."), 200)
    return DamagedLogError(f"{name} is a truncated or corrupt {format_name}: {reason}.")


def convert_stream_error(error: Exception, compression: str | None) -> MalformedDataError:
    if isinstance(error, EOFError):
        return TruncatedDataError(f"the {compression} data ends early")
    if isinstance(error, CorruptStreamError):
        return MalformedDataError(
            f"the {compression} data from here on is corrupt, so none of its values can be "
            f"trusted ({error})"
        )
    return MalformedDataError(f"the {compression or 'input'} data cannot be read further: {error}")


def get_root_cause(
    failure: MalformedDataError | None, stream_error: Exception | None, compression: str | None
) -> MalformedDataError | None:
    """Return the stream's error if it caused a truncation, and otherwise `failure`."""
    if stream_error and (failure is None or isinstance(failure, TruncatedDataError)):
        return convert_stream_error(stream_error, compression)
    return failure
