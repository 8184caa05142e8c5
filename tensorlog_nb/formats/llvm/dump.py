"""Formats a log, in batches, as the text that LLVM's own reader prints."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from ...arrays.ragged import iter_uniform_runs
from ...arrays.spec import Array, TensorSpec
from ...core.catalog import Field
from ...core.index import is_ascending, to_row_array
from ...core.view import View
from ...errors import TensorLogError
from ...text_formatting import escape_unprintable
from .sequential import RawObservation

BATCH_BYTES = 1 << 20
# Below this count, deduplication costs more than it saves.
MIN_DEDUPLICATED_VALUES = 100


class DumpBatch(NamedTuple):
    """Consecutive observations with one schema. Each array has a flat row per observation."""

    contexts: Sequence[str | None]
    ids: Sequence[int]
    tensors: Sequence[tuple[str, Array]]


def format_batches(batches: Iterable[DumpBatch]) -> Iterator[str]:
    """Yield complete lines, including their newlines."""
    last_context = None
    for contexts, ids, tensors in batches:
        headings = []
        for context, observation_id in zip(contexts, ids, strict=True):
            context_line = (
                "" if context == last_context else f"context: {escape_unprintable(str(context))}\n"
            )
            headings.append(f"{context_line}observation: {observation_id}")
            last_context = context
        # Each row contains the text fragments of one observation, so one join suffices.
        cells = np.empty((len(ids), 2 + sum(values.shape[1] or 1 for _, values in tensors)), object)
        cells[:, 0], cells[:, -1], cell_index = headings, "\n", 1
        for name, values in tensors:
            label, width = f"\n{escape_unprintable(name)}: ", values.shape[1]
            cells[:, cell_index] = _format_values(values[:, 0], label) if width else label
            cells[:, cell_index + 1 : cell_index + width] = _format_values(values[:, 1:], ",")
            cell_index += width or 1
        yield "".join(cells.ravel().tolist())


def format_tensor_line(name: str, values: Iterable[Any]) -> str:
    return f"{escape_unprintable(name)}: {','.join(map(str, values))}"


def iter_step_batches(
    steps: Iterable[RawObservation], nbytes: int = BATCH_BYTES
) -> Iterator[DumpBatch]:
    """Group `steps` into batches. On an error, yield the preceding steps first."""
    pending_steps: list[RawObservation] = []
    try:
        for step in steps:
            pending_steps.append(step)
            if len(pending_steps) * (len(step.record) + 64) >= nbytes:
                yield from _group_steps(pending_steps)
                pending_steps = []
    except TensorLogError:
        yield from _group_steps(pending_steps)
        raise
    yield from _group_steps(pending_steps)


def iter_view_batches(view: View) -> Iterator[DumpBatch]:
    """Yield batches in which each observation has its file's own dtypes and order."""
    log_index, names = view.log_index, view.metadata.context_names
    if is_ascending(view.rows):
        position_ranges: Iterable[Any] = (
            selection.positions for selection in log_index.split_by_block(view.rows)
        )
    else:
        position_ranges = (slice(position, position + 1) for position in range(len(view)))
    for positions in position_ranges:
        chunk = view.select(view.rows[positions])
        contexts = [
            names[context_index]
            for context_index in log_index.get_context_numbers(to_row_array(chunk.rows)).tolist()
        ]
        for run, columns in iter_uniform_runs(chunk.read(chunk.specs), len(chunk), ()):
            ids = columns.pop(Field.ID).tolist()
            tensors = [
                (chunk.specs[key].name, np.asarray(values).reshape(len(ids), values[0].size))
                for key, values in columns.items()
            ]
            yield DumpBatch(contexts[run], ids, tensors)


def _group_steps(steps: list[RawObservation]) -> Iterator[DumpBatch]:
    for _, group in groupby(steps, lambda step: (id(step.header), step.score is None)):
        headers, contexts, ids, records, scores = zip(*group, strict=True)
        header = headers[0]
        tensors = _split_records(records, header.features)
        if scores[0] is not None:
            tensors += _split_records(scores, [header.score])
        yield DumpBatch(contexts, ids, tensors)


def _split_records(
    records: Sequence[bytes], specs: Sequence[TensorSpec]
) -> list[tuple[str, Array]]:
    data = np.frombuffer(b"".join(records), np.uint8).reshape(len(records), len(records[0]))
    tensors, start = [], 0
    for spec in specs:
        tensors.append((spec.name, data[:, start : start + spec.nbytes].copy().view(spec.dtype)))
        start += spec.nbytes
    return tensors


def _format_values(values: Array, prefix: str) -> Array:
    """Format each distinct value once, since formatting costs more than a lookup."""
    distinct, indices = values.ravel(), np.arange(values.size)
    if values.size > MIN_DEDUPLICATED_VALUES:
        # Compare bit patterns, so that 0.0 and -0.0 are distinct.
        bits = distinct.view(f"u{values.itemsize}")
        if (max_bits := int(bits.max())) < values.size // 8:
            distinct, indices = np.arange(max_bits + 1, dtype=bits.dtype), bits.astype(np.intp)
        else:
            distinct = np.unique(bits)
            indices = distinct.searchsorted(bits)
    texts = np.array([f"{prefix}{value}" for value in distinct.view(values.dtype).tolist()], object)
    return texts[indices].reshape(values.shape)
