"""A PNG encoder. For the small bitmaps of a display, it is five times as fast as Pillow's."""

import struct

import numpy as np
from isal import isal_zlib

from ...arrays.spec import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_INDEXED_COLOR, _RGB_COLOR, _RGBA_COLOR = 3, 2, 6
_NO_FILTER, _UP_FILTER = 0, 2


def encode_indexed_png(indices: Array, palette: Array) -> bytes:
    """Encode a matrix of uint8 `indices` into the RGBA rows of `palette`."""
    chunks = _encode_chunk(b"PLTE", palette[:, :3].tobytes())
    chunks += _encode_chunk(b"tRNS", palette[:, 3].tobytes())
    return _encode_png(indices, _INDEXED_COLOR, _NO_FILTER, chunks)


def encode_color_png(pixels: Array) -> bytes:
    """Encode uint8 `pixels` of shape (height, width, 3) or (height, width, 4)."""
    differences = pixels.copy()
    differences[1:] -= pixels[:-1]
    return _encode_png(differences, _RGB_COLOR if pixels.shape[2] == 3 else _RGBA_COLOR, _UP_FILTER)


def _encode_png(samples: Array, color_type: int, filter_type: int, chunks: bytes = b"") -> bytes:
    height, width = samples.shape[:2]
    scanlines = np.empty((height, 1 + samples[0].size), np.uint8)
    scanlines[:, 0], scanlines[:, 1:] = filter_type, samples.reshape(height, -1)
    header = struct.pack(">IIBB3x", width, height, 8, color_type)
    data = _encode_chunk(b"IDAT", isal_zlib.compress(scanlines.tobytes(), 1))
    return _SIGNATURE + _encode_chunk(b"IHDR", header) + chunks + data + _encode_chunk(b"IEND", b"")


def _encode_chunk(name: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + name + data + isal_zlib.crc32(name + data).to_bytes(4)
