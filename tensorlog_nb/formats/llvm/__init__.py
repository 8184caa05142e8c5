"""LLVM's training log: a JSON header, then JSON event lines, each followed by raw tensors."""

from collections.abc import Sequence
from typing import BinaryIO, cast

from ...core.index import IndexedSpan
from ...core.trail import LazyTrail
from ...core.view import View
from ...storage.bundle import Bundle, BundleMember
from ...storage.content import Content, FileContent
from ..protocols import BundleReader, FileWriter, IncrementalReader, ReadResult, verify_spans
from ..trail.reader import attach_trail
from . import syntax
from .bundle import make_bundle_member, read_bundle
from .indexing import read_segments
from .segment import LogSegment, scan_segment
from .writer import encode_log


class LlvmFormat(BundleReader, IncrementalReader, FileWriter):
    name = syntax.LLVM_FORMAT_NAME
    suffixes = (".log",)

    def can_read(self, head: bytes) -> bool:
        return syntax.has_header_prefix(head)

    def read(self, content: Content) -> ReadResult:
        return _attach_file_trail(read_segments(content), content, LazyTrail())

    def read_appended(
        self, content: Content, spans: Sequence[IndexedSpan], trail: LazyTrail
    ) -> ReadResult:
        """Rescan from the last segment with observations, which may have gained an outcome."""
        segments = cast(list[LogSegment], spans)
        last_index = max(
            (index for index, span in enumerate(spans) if getattr(span, "block", None)), default=0
        )
        if not last_index:
            return self.read(content)
        # A writer extends its header when it first sees a score.
        header = scan_segment(content, None, 0, 1)
        verify_spans(content, spans[1:], header.end - spans[0].end)
        indexed_segments = segments[:last_index] if header.digest == spans[0].digest else []
        return _attach_file_trail(read_segments(content, indexed_segments), content, trail)

    def make_bundle_member(self, content: FileContent, data: bytes) -> BundleMember | None:
        return make_bundle_member(content, data)

    def read_bundle(
        self, members: list[BundleMember], trail_indices: list[int]
    ) -> ReadResult | None:
        bundle = Bundle(members)
        result = read_bundle(bundle, members, trail_indices)
        bundle.finish_indexing(cache=result is not None)
        return result

    def can_replace(self, content: Content) -> bool:
        return scan_segment(content, None, 0, 1).next_header is not None

    def write(self, view: View, file: BinaryIO) -> None:
        file.writelines(encode_log(view, embeds_trail=True))


def _attach_file_trail(
    result: ReadResult, content: Content, previous_trail: LazyTrail
) -> ReadResult:
    if isinstance(content, FileContent):
        attach_trail(result, content, previous_trail.verified_prefix)
    return result


LLVM = LlvmFormat()
