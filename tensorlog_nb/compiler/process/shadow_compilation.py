"""A second compile in lockstep with the first, to recover a feature that the first overwrites.

LLVM 17 to 20 store the inliner's default decision over the callee's block count. The shadow
compile receives the same actions but does not report the default, so it has the true count.
"""

from ...core.advisors.inliner import CALLEE_BLOCK_COUNT
from ...errors import CaptureError
from ...formats.llvm.sequential import read_events
from ...formats.llvm.syntax import EventKind, LogHeader
from .channel import CompilerChannel


class ShadowCompilation:
    def __init__(self, channel: CompilerChannel) -> None:
        self.channel = channel
        self._events = read_events(channel.stream)

    def repair_record(self, record: bytes) -> bytes:
        """Return the main compile's `record` with the block count restored and the default last."""
        header, shadow = self._read_next_record()
        start = header.offsets[list(header.specs).index(CALLEE_BLOCK_COUNT)]
        stop = start + 8
        if record[:start] + record[stop : len(shadow)] != shadow[:start] + shadow[stop:]:
            raise _make_divergence_error()
        return shadow + record[start:stop]

    def _read_next_record(self) -> tuple[LogHeader, bytes]:
        for kind, _, header, payload in self._events:
            if kind is EventKind.OBSERVATION:
                return header, payload
        self.channel.check_exit()
        raise _make_divergence_error()


def _make_divergence_error() -> CaptureError:
    return CaptureError(
        f"Two runs of this compile differ, so {CALLEE_BLOCK_COUNT} cannot be logged together "
        "with the default decision.",
        "Use LLVM 21 or later, or pass with_default=False.",
    )
