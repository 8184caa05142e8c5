"""Decodes the records of a trace into columns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from ...arrays.spec import VARIABLE_LENGTH, Array, Schema, TensorSpec
from ...storage.failures import MalformedDataError
from ...storage.framing import iter_records
from ..batches import DecodedBatch
from ..blocks import ArrayBlock, DecodedColumn, check_columns, encode_strings
from ..metadata_document import METADATA_KEY
from ..protos import build_message_classes, parse_protobuf
from ..stored_metadata import StoredMetadata
from .rewards import RecordTrait, compute_reward_traits
from .uniform import decode_uniform_steps

REWARD = "reward"
UNSCORED_KEY = f"{METADATA_KEY}.unscored".encode()
"""The context feature of a record whose reward is only a placeholder for ml-compiler-opt."""
COST_KEY = f"{METADATA_KEY}.cost".encode()
"""The context feature with the serialized scores, if they must not be used as rewards."""
IDS_KEY = f"{METADATA_KEY}.ids".encode()
"""The context feature with a record's observation ids, if they are not 0, 1, 2 and so on."""

MESSAGES = build_message_classes(
    {
        "SequenceExample": "1 context FeatureLists, 2 feature_lists FeatureLists",
        "FeatureLists": "1 entries Entry*",
        "Entry": "1 name bytes, 2 feature_list bytes",
        "FeatureList": "1 steps Feature*",
        "Feature": "1 bytes_list BytesList, 2 float_list FloatList, 3 int64_list Int64List",
        "BytesList": "1 value bytes*",
        "FloatList": "1 value float*",
        "Int64List": "1 value int64*",
        # Declaring `steps` as a singular field merges them, and yields each step's packed values
        # as one string, without a Python object per step or per value.
        "MergedList": "1 steps PackedFeature",
        "PackedFeature": "1 bytes_list BytesList, 2 float_list BytesList, 3 int64_list BytesList",
    }
)

_get_name_and_list = attrgetter("name", "feature_list")

type _ColumnKey = tuple[str, str]
"""A feature name, and the protobuf field that contains its values."""


class _FeatureSteps(NamedTuple):
    """The steps of one record's feature list that have one value type."""

    field_name: str
    step_indices: Sequence[int]
    values: list[Any]
    """For each step, the packed numbers, or an array of text."""


class _TraceRecord(NamedTuple):
    feature_lists: dict[bytes, bytes]
    stored: StoredMetadata | None
    ids: Sequence[int]
    end_offset: int

    @property
    def is_imitation(self) -> bool:
        return b"module_name" in self.feature_lists and b"action" in self.feature_lists


class TraceDecoder:
    def __init__(self) -> None:
        self.has_other_records = False
        self.record_traits: list[int] = []
        self.record_sizes: list[int] = []
        self.saved_schema: Schema | None = None
        """The original dtypes and shapes, if `log.save` wrote this trace."""

    def decode(self, data: bytes, first_row: int) -> DecodedBatch:
        records, failure = list[_TraceRecord](), None
        try:
            for payload, end_offset in iter_records(data):
                records.append(self._parse_record(payload, end_offset))
        except MalformedDataError as error:
            failure = error.copy_without_traceback()
        try:
            columns, lengths = _decode_columns(records)
        except MalformedDataError:
            records, corruption = _truncate_at_corrupt_record(records)
            failure = corruption or failure
            columns, lengths = _decode_columns(records)
        schema, reward = self.saved_schema, columns.get((REWARD, "float_list"))
        is_score = reward and not reward.spec.ragged and (not schema or schema.score)
        score = columns.pop((REWARD, "float_list")) if is_score else None
        traits = compute_reward_traits(score.values if score else None, lengths)
        is_imitation = np.array([record.is_imitation for record in records], bool)
        traits[is_imitation | (lengths == 0)] |= int(RecordTrait.IMITATION)
        self.record_traits += traits.tolist()
        end_offsets = [0, *(record.end_offset for record in records)]
        self.record_sizes += np.diff(end_offsets).tolist()
        if schema:
            specs = {spec.name: spec for spec in schema.features}
            columns = {
                key: _restore_saved_spec(column, specs.get(key[0]))
                for key, column in columns.items()
            }
            score = score and _restore_saved_spec(score, schema.score)
        starts = lengths.cumsum() - lengths
        ids = np.arange(lengths.sum()) - starts.repeat(lengths)
        for index, record in enumerate(records):
            if record.ids and len(record.ids) == lengths[index]:
                ids[starts[index] :][: lengths[index]] = record.ids
        return DecodedBatch(
            ArrayBlock([columns[key] for key in sorted(columns)], ids, score),
            end_offsets[-1],
            failure,
            starts.tolist(),
            list(map(_get_module_name, records)) if is_imitation.any() else (),
            {index: record.stored for index, record in enumerate(records) if record.stored},
        )

    def _parse_record(self, payload: bytes, end_offset: int) -> _TraceRecord:
        example, stored_metadata, ids = parse_protobuf(MESSAGES.SequenceExample, payload), None, ()
        feature_lists = dict(map(_get_name_and_list, example.feature_lists.entries))
        for entry in example.context.entries:
            if entry.name == UNSCORED_KEY:
                feature_lists.pop(REWARD.encode(), None)
            elif entry.name == COST_KEY:
                feature_lists[REWARD.encode()] = _parse_bytes_feature(entry.feature_list)
            elif entry.name == IDS_KEY:
                ids = parse_protobuf(MESSAGES.Feature, entry.feature_list).int64_list.value
            elif entry.name == METADATA_KEY.encode():
                stored_metadata = StoredMetadata.from_json(_parse_bytes_feature(entry.feature_list))
                self.saved_schema = self.saved_schema or stored_metadata.schema
        if payload and not (stored_metadata or example.HasField("feature_lists")):
            self.has_other_records = True
        return _TraceRecord(feature_lists, stored_metadata, ids, end_offset)


def _parse_bytes_feature(data: bytes) -> bytes:
    return b"".join(parse_protobuf(MESSAGES.Feature, data).bytes_list.value)


def _get_module_name(record: _TraceRecord) -> str:
    feature_list = record.feature_lists.get(b"module_name", b"")
    steps = parse_protobuf(MESSAGES.FeatureList, feature_list).steps
    return b"".join(steps[0].bytes_list.value).decode(errors="replace") if steps else ""


def _truncate_at_corrupt_record(
    records: list[_TraceRecord],
) -> tuple[list[_TraceRecord], MalformedDataError | None]:
    for index, record in enumerate(records):
        try:
            for feature_list in record.feature_lists.values():
                _parse_feature_list(feature_list)
        except MalformedDataError as failure:
            return records[:index], failure
    return records, None


def _group_by_name(records: list[_TraceRecord]) -> dict[bytes, tuple[Array, list[bytes]]]:
    """Return, for each feature name, the indices of the records that have it, and their lists."""
    nonempty_indices = [index for index, record in enumerate(records) if record.feature_lists]
    mappings = [records[index].feature_lists for index in nonempty_indices]
    if mappings and all(mapping.keys() == mappings[0].keys() for mapping in mappings):
        all_indices = np.array(nonempty_indices)
        return {name: (all_indices, list(map(itemgetter(name), mappings))) for name in mappings[0]}
    indices_by_name = defaultdict(list)
    for index in nonempty_indices:
        for name in records[index].feature_lists:
            indices_by_name[name].append(index)
    return {
        name: (np.array(indices), [records[index].feature_lists[name] for index in indices])
        for name, indices in indices_by_name.items()
    }


def _decode_columns(records: list[_TraceRecord]) -> tuple[dict[_ColumnKey, DecodedColumn], Array]:
    """Return the columns, and the step count of each record."""
    uniform_features = {}
    irregular_features = defaultdict[_ColumnKey, list[tuple[int, _FeatureSteps]]](list)
    lengths = np.zeros(len(records), np.int64)
    for raw_name, (record_indices, feature_lists) in _group_by_name(records).items():
        name = raw_name.decode(errors="replace")
        if uniform := decode_uniform_steps(feature_lists):
            uniform_features[name] = uniform.values, uniform.counts, record_indices
            lengths[record_indices] = np.maximum(lengths[record_indices], uniform.counts)
            continue
        for index, feature_list in zip(record_indices.tolist(), feature_lists, strict=True):
            length, step_groups = _parse_feature_list(feature_list)
            lengths[index] = max(lengths[index], length)
            for steps in step_groups:
                irregular_features[name, steps.field_name].append((index, steps))
    starts, row_count = lengths.cumsum() - lengths, int(lengths.sum())
    gaps = [
        (row_count - len(values), 8 * values.shape[1]) for values, _, _ in uniform_features.values()
    ]
    check_columns(gaps + [_measure_gaps(parts, row_count) for parts in irregular_features.values()])
    columns = {
        key: _decode_column(key[0], parts, starts, row_count)
        for key, parts in irregular_features.items()
    }
    for name, (values, counts, record_indices) in uniform_features.items():
        is_float = values.dtype.kind == "f"
        spec = TensorSpec(name, 0, values.shape[1:], np.dtype("<f4" if is_float else np.int64))
        column = DecodedColumn(spec, values)
        if len(values) < row_count:
            shifts = starts[record_indices] - (counts.cumsum() - counts)
            rows = np.arange(len(values)) + shifts.repeat(counts)
            column = DecodedColumn.from_flat_values(
                spec, values.astype(spec.dtype), [spec.shape], rows, row_count
            )
        columns[name, "float_list" if is_float else "int64_list"] = column
    return columns, lengths


def _parse_feature_list(data: bytes) -> tuple[int, list[_FeatureSteps]]:
    """Return the step count, and the steps grouped by value type."""
    # This also validates the packed values, which parsing the merged form does not.
    steps = parse_protobuf(MESSAGES.FeatureList, data).steps
    match parse_protobuf(MESSAGES.MergedList, data).steps.ListFields():
        case [(field, packed)] if (
            field.name != "bytes_list" and len(packed.value) == len(steps) > 0
        ):
            return len(steps), [_FeatureSteps(field.name, range(len(steps)), packed.value[:])]
    values_by_field: defaultdict[str, dict[int, Any]] = defaultdict(dict)
    for index, step in enumerate(steps):
        for field, values in step.ListFields():
            is_text = field.name == "bytes_list"
            values_by_field[field.name][index] = (
                encode_strings(values.value) if is_text else _get_packed_bytes(values)
            )
    return len(steps), [
        _FeatureSteps(field_name, list(values_by_step), list(values_by_step.values()))
        for field_name, values_by_step in values_by_field.items()
    ]


def _get_packed_bytes(values: Any) -> bytes:
    values.DiscardUnknownFields()
    return b"".join(MESSAGES.BytesList.FromString(values.SerializeToString()).value)


def _measure_gaps(parts: list[tuple[int, _FeatureSteps]], row_count: int) -> tuple[int, int]:
    """Return the number of rows without a value, and an upper bound on the size of the first."""
    missing_count = row_count - sum(len(steps.values) for _, steps in parts)
    first = parts[0][1].values[0]
    # One packed byte can decode to an int64.
    return missing_count, 8 * len(first) if isinstance(first, bytes) else first.nbytes


def _decode_column(
    name: str, parts: list[tuple[int, _FeatureSteps]], starts: Array, row_count: int
) -> DecodedColumn:
    field_name = parts[0][1].field_name
    values: list[Any] = []
    for _, steps in parts:
        values += steps.values
    rows: Sequence[int] = range(row_count)
    if len(values) < row_count:
        rows = [starts[record] + step for record, steps in parts for step in steps.step_indices]
    if field_name == "bytes_list":
        flat, shapes = np.concatenate(values, axis=None), [entry.shape for entry in values]
    else:
        flat, sizes = (_decode_floats if field_name == "float_list" else _decode_integers)(values)
        shapes = [(size,) for size in (sizes[:1] if (sizes == sizes[0]).all() else sizes).tolist()]
    spec = TensorSpec(name, 0, (), flat.dtype, field_name == "bytes_list")
    return DecodedColumn.from_flat_values(spec, flat, shapes, rows, row_count)


def _restore_saved_spec(column: DecodedColumn, spec: TensorSpec | None) -> DecodedColumn:
    """Return `column` with the dtype and shape of `spec`, if that preserves its values."""
    if spec is None or column.spec.is_text:
        return column
    is_ragged = column.values.dtype == object
    entries = column.values.tolist() if is_ragged else [column.values]
    shape = spec.shape if is_ragged else (len(column.values), *spec.shape)
    if spec.ragged and (not is_ragged or spec.shape.count(VARIABLE_LENGTH) > 1):
        shape = (VARIABLE_LENGTH,) if is_ragged else column.values.shape
        spec = replace(spec, shape=column.spec.shape)
    try:
        with np.errstate(all="ignore"):
            converted_entries: list[Any] = [
                None if entry is None else entry.astype(spec.dtype, copy=False).reshape(shape)
                for entry in entries
            ]
    except ValueError:
        return column
    if spec.dtype != column.spec.dtype and not all(
        old_entry is None
        or np.array_equal(np.ma.compressed(old_entry), np.ma.compressed(new_entry), equal_nan=True)
        for old_entry, new_entry in zip(entries, converted_entries, strict=True)
    ):
        return column
    return DecodedColumn(
        spec, np.fromiter(converted_entries, object) if is_ragged else converted_entries[0]
    )


def _decode_floats(packed_steps: list[bytes]) -> tuple[Array, Array]:
    return np.frombuffer(b"".join(packed_steps), "<f4"), _get_lengths(packed_steps) // 4


def _decode_integers(packed_steps: list[bytes]) -> tuple[Array, Array]:
    data = b"".join(packed_steps)
    if data.isascii():
        # A varint below 128 is one byte.
        return np.frombuffer(data, np.uint8).astype(np.int64), _get_lengths(packed_steps)
    serialized_list = MESSAGES.BytesList(value=[data]).SerializeToString()
    flat = np.array(MESSAGES.Int64List.FromString(serialized_list).value, np.int64)
    varint_ends = np.flatnonzero(np.frombuffer(data, np.uint8) < 128)
    return flat, np.diff(varint_ends.searchsorted(_get_lengths(packed_steps).cumsum()), prepend=0)


def _get_lengths(packed_steps: list[bytes]) -> Array:
    return np.fromiter(map(len, packed_steps), np.int64, len(packed_steps))
