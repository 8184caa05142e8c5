"""ML-Compiler-Bridge's messages: a length, and then a header with tensors, or a JSON object."""

from ...storage.content import Content
from ...storage.framing import has_message_prefix
from ..batches import read_batches
from ..protocols import FileReader, ReadResult
from . import bytes_mode
from .json_mode import JsonDecoder


class BridgeFormat(FileReader):
    name = "ML-Compiler-Bridge stream"

    def can_read(self, head: bytes) -> bool:
        return has_message_prefix(head)

    def read(self, content: Content) -> ReadResult:
        if bytes_mode.has_header_prefix(content.read(8, 64)):
            return read_batches(content, bytes_mode.decode_messages)
        decoder = JsonDecoder()
        result = read_batches(content, decoder.decode)
        # JSON writes 3.0 as 3, so a later message can promote an already decoded feature.
        return read_batches(content, decoder.decode) if decoder.types_changed else result
