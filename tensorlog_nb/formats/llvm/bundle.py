"""Scans small logs that have the same header as if they were one file."""

from ...storage.bundle import Bundle, BundleMember
from ...storage.content import FileContent
from ...storage.failures import MalformedDataError
from ..protocols import ReadResult
from ..trail.reader import attach_trails
from .segment import scan_bundle
from .syntax import METADATA_MARKER, parse_header


def make_bundle_member(content: FileContent, data: bytes) -> BundleMember | None:
    """Return a member whose key is its header without the per-module metadata."""
    if not (header_end := data.find(b"\n") + 1):
        return None
    specs, marker, _ = (header := data[:header_end]).partition(METADATA_MARKER)
    # Stored metadata is keyed by its first context, so the file must have one.
    if marker and header_end == len(data):
        return None
    return BundleMember(
        content, specs + b"}\n" if marker else specs, header, memoryview(data)[header_end:]
    )


def read_bundle(
    bundle: Bundle, members: list[BundleMember], trail_indices: list[int]
) -> ReadResult | None:
    """Return None unless each member is complete and starts with a context line."""
    try:
        header = parse_header(members[0].bundle_key)
    except MalformedDataError:
        return None
    segment, offsets = scan_bundle(bundle, header)
    file_starts = bundle.find_member_starts(offsets)
    if file_starts is None or segment.failure or segment.next_header or header.stored is not None:
        return None
    result = ReadResult(
        file_starts=file_starts,
        schemas=[header],
        blocks=[segment.block] if segment.block else [],
        context_names=segment.context_names,
        context_starts=segment.context_starts,
        stored={
            first_context: member.header[len(member.bundle_key) - 2 + len(METADATA_MARKER) : -2]
            for first_context, member in zip(file_starts, members, strict=True)
            if len(member.header) > len(member.bundle_key)
        },
    )
    trail_owners = {
        index: (members[index].content, members[index].header, bytes(members[index].body))
        for index in trail_indices
    }
    attach_trails(result, trail_owners)
    return result
