"""Decodes the observations of one segment into columns."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...arrays.column_buffers import make_unaligned_view
from ...arrays.spec import Array, Schema, TensorSpec
from ...core.catalog import Field
from ..protocols import ByteSpan
from .scanner import ScanResult
from .syntax import LogHeader

# Scores this many times smaller than an observation are cached, which saves a pass.
CACHED_SCORE_RATIO = 256

_ONE = np.ones(1, np.int16)


class DeltaRunLengthArray:
    """Integers stored as run-length encoded differences, which keeps the index small."""

    def __init__(self, values: Array) -> None:
        if len(values) == 1:
            # In a log whose shapes vary, most segments have one observation.
            self._deltas, self._counts = values, _ONE
            return
        deltas = values.copy()
        deltas[1:] -= values[:-1]
        bounds = np.concatenate(([0], np.flatnonzero(deltas[1:] != deltas[:-1]) + 1, [len(deltas)]))
        self._deltas, self._counts = (
            _downcast_integers(deltas[bounds[:-1]]),
            _downcast_integers(np.diff(bounds)),
        )

    def to_array(self) -> Array:
        return self._deltas.astype(np.int64).repeat(self._counts).cumsum()


def _downcast_integers(values: Array) -> Array:
    int16_values = values.astype(np.int16)
    return int16_values if (int16_values == values).all() else values


class RecordBlock:
    def __init__(self, span: ByteSpan, header: LogHeader, scan: ScanResult, data: bytes) -> None:
        """Index the observations of `span`, whose bytes are at the start of `data`."""
        self.schema: Schema = header
        self.nbytes = span.end - span.start
        self._span, self._header, self._row_count = span, header, len(scan.ids)
        self._ids, self._payloads = (
            DeltaRunLengthArray(scan.ids),
            DeltaRunLengthArray(scan.payloads),
        )
        self._score_gaps = None if scan.score_gaps is None else DeltaRunLengthArray(scan.score_gaps)
        self._cached_scores = None
        if header.score and header.record_bytes >= CACHED_SCORE_RATIO * header.score_bytes:
            self._cached_scores = self._read_scores(data, scan.payloads, slice(None)).copy()

    def __len__(self) -> int:
        return self._row_count

    def read(self, slots: Sequence[int], rows: slice | Array) -> list[Array]:
        columns: dict[int, Array] = {}
        if Field.ID in slots:
            columns[Field.ID] = self._ids.to_array()[rows]
        if Field.SCORE in slots and self._cached_scores is not None:
            columns[Field.SCORE] = self._cached_scores[rows]
        if len(slots) > len(columns):
            data, payloads = self._span.read(), self._payloads.to_array()[rows]
            columns |= self._read_features(data, payloads, [slot for slot in slots if slot >= 0])
            if Field.SCORE in slots and self._cached_scores is None:
                columns[Field.SCORE] = self._read_scores(data, payloads, rows)
        return [columns[slot] for slot in slots]

    def read_scalars(self, slots: Array, rows: slice | Array) -> Array:
        """Return a float64 matrix with a row per slot and a column per entry of `rows`."""
        data, payloads = self._span.read(), self._payloads.to_array()[rows]
        offsets, dtype_indices, dtypes = _get_slot_table(self._header)
        table = np.empty((len(slots), len(payloads)))
        for dtype_index, dtype in enumerate(dtypes):
            slot_indices = np.flatnonzero(dtype_indices[slots] == dtype_index)
            starts = offsets[slots[slot_indices], np.newaxis] + payloads
            table[slot_indices] = make_unaligned_view(data, dtype)[starts]
        return table

    def _read_features(self, data: bytes, payloads: Array, slots: list[int]) -> dict[int, Array]:
        """Gather the needed byte range of each record once, and return views of it."""
        if not slots:
            return {}
        offsets, specs = self._header.offsets, self._header.features
        first, last = offsets[min(slots)], offsets[max(slots) + 1]
        records = _gather_records(data, payloads, first, last - first)
        return {slot: _view_column(records, offsets[slot] - first, specs[slot]) for slot in slots}

    def _read_scores(self, data: bytes, payloads: Array, rows: slice | Array) -> Array:
        spec = self._header.score
        assert spec and self._score_gaps
        is_present = (gaps := self._score_gaps.to_array()[rows]) > 0
        values = _view_column(
            _gather_records(data, (payloads + gaps)[is_present], 0, spec.nbytes), 0, spec
        )
        if is_present.all():
            return values
        scores: Array = np.ma.masked_all((len(gaps), *spec.shape), spec.dtype)
        scores[is_present] = values
        return scores


@lru_cache(maxsize=16)
def _get_slot_table(header: LogHeader) -> tuple[Array, Array, list[str]]:
    """Return each slot's offset, each slot's index into the distinct dtypes, and those dtypes."""
    dtypes, dtype_indices = np.unique(
        [spec.dtype.str for spec in header.features], return_inverse=True
    )
    return np.array(header.offsets), dtype_indices, dtypes.tolist()


def _gather_records(data: bytes, starts: Array, offset: int, size: int) -> Array:
    """Return a matrix with `size` bytes at `offset` from each of `starts`."""
    if not size:
        return np.empty((len(starts), 0), np.uint8)
    if len(starts) == 1:
        return np.frombuffer(data, np.uint8, size, starts[0] + offset)[np.newaxis]
    return make_unaligned_view(data, f"V{size}", offset)[starts].view(np.uint8).reshape(-1, size)


def _view_column(records: Array, offset: int, spec: TensorSpec) -> Array:
    values = records[:, offset : offset + spec.nbytes].view(spec.dtype)
    return values.reshape(len(records), *spec.shape)
