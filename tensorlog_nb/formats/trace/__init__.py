"""ml-compiler-opt's traces: TFRecord files with one SequenceExample per episode."""

from functools import reduce
from itertools import pairwise
from operator import and_
from typing import BinaryIO

import numpy as np

from ...core.view import View
from ...errors import NotALogError
from ...storage.bundle import Bundle, BundleMember
from ...storage.content import Content, FileContent
from ...storage.framing import has_record_prefix
from ..batches import read_batches
from ..metadata_document import METADATA_KEY
from ..protocols import BundleReader, FileWriter, ReadResult
from .rewards import RecordTrait, infer_trace_scoring

# The metadata key is the first name in a trace that `log.save` wrote.
KEY_SEARCH_BYTES = 64


class TraceFormat(BundleReader, FileWriter):
    name = "ml-compiler-opt trace"
    suffixes = (".tfrecord", ".tfrecords")
    is_module = False

    def can_read(self, head: bytes) -> bool:
        return has_record_prefix(head)

    def read(self, content: Content) -> ReadResult:
        from .reader import TraceDecoder

        decoder = TraceDecoder()
        result = read_batches(content, decoder.decode)
        if decoder.has_other_records and not result.blocks:
            raise NotALogError(
                f"{content.name} is a TFRecord file, but it contains no SequenceExample steps."
            )
        if decoder.saved_schema:
            result.schemas.insert(0, decoder.saved_schema)
        else:
            _set_scoring(result, _intersect_traits(decoder.record_traits))
        return result

    def make_bundle_member(self, content: FileContent, data: bytes) -> BundleMember | None:
        # A saved trace has its own schema.
        return None if _is_saved_trace(data) else BundleMember(content, b"", b"", memoryview(data))

    def read_bundle(
        self, members: list[BundleMember], trail_indices: list[int]
    ) -> ReadResult | None:
        from .reader import TraceDecoder

        bundle, decoder = Bundle(members), TraceDecoder()
        result = read_batches(bundle, decoder.decode)
        file_starts = bundle.find_member_starts(np.cumsum([0, *decoder.record_sizes])[:-1])
        bundle.finish_indexing(cache=False)
        if file_starts is None or result.problems or result.stored or decoder.has_other_records:
            return None
        file_traits = {
            _intersect_traits(decoder.record_traits[start:stop])
            for start, stop in pairwise([*file_starts, None])
        }
        if len({infer_trace_scoring(traits, result.schemas) for traits in file_traits}) > 1:
            return None
        result.file_starts, result.spans = file_starts, []
        _set_scoring(result, reduce(and_, file_traits))
        return result

    def can_replace(self, content: Content) -> bool:
        head = content.read(0, KEY_SEARCH_BYTES)
        return self.can_read(head) and _is_saved_trace(head)

    def write(self, view: View, file: BinaryIO) -> None:
        from .writer import write_trace

        write_trace(view, file)


def _is_saved_trace(data: bytes) -> bool:
    return METADATA_KEY.encode() in data[:KEY_SEARCH_BYTES]


def _intersect_traits(record_traits: list[int]) -> RecordTrait:
    return RecordTrait(reduce(and_, set(record_traits), int(~RecordTrait(0))))


def _set_scoring(result: ReadResult, traits: RecordTrait) -> None:
    result.scoring = infer_trace_scoring(traits, result.schemas)
    if RecordTrait.IMITATION in traits and result.blocks:
        result.roles["action"] = "action"
