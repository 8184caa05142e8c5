"""Pairing of the contexts, observations and tensor names of two logs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128

from ..arrays.column_buffers import find_missing_rows
from ..arrays.spec import Array
from ..core.advisors import get_roles
from ..core.catalog import Field, Key
from ..core.index import to_row_array
from ..core.view import View
from ..errors import UsageError
from ..formats.trace.keys import INLINER_KEY
from ..formats.watch_files import label_by_rank
from ..storage.discovery import make_natural_sort_key
from ..storage.streams import remove_compression_suffix
from .comparison.feature_differences import find_comparable_features
from .episodes import compute_context_scores

type NameMap = Mapping[str, str] | Callable[[str], str | None]

_WRAPPER_COMPONENTS = re.compile(r"(?<![^.])(_orig_mod|module|_\w+_wrapped_module)(\.|$)")
_PARAMETER_NAME = re.compile(r"(?<![^./_])(weights?|bias|kernel|running_mean|running_var)$")


class ContextAlignment(NamedTuple):
    """Positions in `a.contexts` and `b.contexts`, without contexts that have no data."""

    pairs: Array
    """A row for each pair."""
    unmatched: tuple[list[int], list[int]] = ([], [])
    """The contexts that the other run lacks."""
    unidentified: tuple[list[int], list[int]] = ([], [])
    """Trace records for which it is unknown whether the other run has them."""


def align_contexts(a: View, b: View) -> ContextAlignment:
    has_content, pairs = [_has_content(view) for view in (a, b)], _align_by_name(a, b)
    pairs = pairs[has_content[0][pairs[:, 0]] | has_content[1][pairs[:, 1]]]
    remaining_positions = []
    for side, is_remaining in enumerate(has_content):
        is_remaining[pairs[:, side]] = False
        remaining_positions.append(np.flatnonzero(is_remaining).tolist())
    if not all(remaining_positions):
        return ContextAlignment(pairs, (remaining_positions[0], remaining_positions[1]))
    unnamed_positions = [
        _find_unnamed_contexts(view, positions)
        for view, positions in zip((a, b), remaining_positions, strict=True)
    ]
    in_trace = any(not file.is_module for view in (a, b) for file in view.all_files)
    # If the other run has unnamed records, a name cannot show that it lacks a context.
    candidates = [
        positions if in_trace and other else own_unnamed_positions
        for positions, own_unnamed_positions, other in zip(
            remaining_positions, unnamed_positions, unnamed_positions[::-1], strict=True
        )
    ]
    data_pairs = np.array(_align_by_data(a, b, *candidates), np.int64).reshape(-1, 2)
    pairs = np.concatenate([pairs, data_pairs])
    left, right = (
        sorted(set(remaining_positions[side]).difference(data_pairs[:, side].tolist()))
        for side in (0, 1)
    )
    unidentified_positions = [
        sorted({*positions} & {*own_unnamed_positions})
        for positions, own_unnamed_positions in zip((left, right), candidates, strict=True)
    ]
    if not (in_trace and all(unidentified_positions)):
        unidentified_positions = [[], []]
    unmatched_positions = (
        sorted(set(left).difference(unidentified_positions[0])),
        sorted(set(right).difference(unidentified_positions[1])),
    )
    return ContextAlignment(
        pairs[pairs[:, 0].argsort()],
        unmatched_positions,
        (unidentified_positions[0], unidentified_positions[1]),
    )


def _has_content(view: View) -> Array:
    """Return, for each context, whether it has an observation or a result."""
    scores, is_non_empty = compute_context_scores(view), view.contexts.lengths > 0
    return is_non_empty if scores is None else is_non_empty | ~np.ma.getmaskarray(scores)


def _align_by_name(a: View, b: View) -> Array:
    modules: list[Sequence[Hashable]] = [[""] * len(view.all_files) for view in (a, b)]
    if len(a.files) > 1 or len(b.files) > 1 or (_is_from_corpus(a) and _is_from_corpus(b)):
        paths = [_get_module_path_keys(view) for view in (a, b)]
        shared_paths = set(paths[0]) & set(paths[1])
        modules = [
            [
                path if path in shared_paths else functions
                for path, functions in zip(view_paths, _get_module_function_keys(view), strict=True)
            ]
            for view_paths, view in zip(paths, (a, b), strict=True)
        ]
    first, second = map(_get_context_keys, (a, b), modules, strict=False)
    positions_by_key = dict(zip(second, range(len(second)), strict=True))
    paired_positions = np.fromiter(
        map(positions_by_key.get, first, repeat(-1)), np.int64, len(first)
    )
    return np.column_stack([np.arange(len(first)), paired_positions])[paired_positions >= 0]


def _is_from_corpus(view: View) -> bool:
    """Return whether `view` was selected from a corpus, so that its module name counts."""
    module = view.metadata.modules[0] if view.metadata.modules else None
    return len(view.all_files) > 1 or bool(
        module and module.name and module.details.functions_digest is not None
    )


def _get_module_path_keys(view: View) -> list[Hashable]:
    """Return a key per module: its path and repeat count, or "" for a trace shard."""
    occurrence_counts, paths = Counter[str](), list[Hashable]()
    pairs = zip(view.all_files, view.metadata.modules, strict=True)
    names = [remove_compression_suffix(module.name or file.name) for file, module in pairs]
    for file, name in zip(view.all_files, label_by_rank(names), strict=True):
        paths.append((name, occurrence_counts[name]) if file.is_module else "")
        occurrence_counts[name] += 1
    return paths


def _get_module_function_keys(view: View) -> list[Hashable]:
    """Return a key per module from its functions, which are the same in every run."""
    digests = list(map(view.compute_functions_digest, range(len(view.all_files))))
    counts = Counter(digests)
    return [digest if digest and counts[digest] == 1 else object() for digest in digests]


def _get_context_keys(view: View, modules: Sequence[Hashable]) -> list[Hashable]:
    """Return a key per context. Repeats are counted in the whole module, not the view."""
    contexts = view.contexts
    module_keys = map(modules.__getitem__, view.contexts.file_numbers.tolist())
    keys: list[Hashable] = list(
        zip(module_keys, contexts.names, contexts.repeat_counts.tolist(), strict=True)
    )
    for position in _find_unnamed_records(view):
        keys[position] = object()
    return keys


def _find_unnamed_records(view: View) -> list[int]:
    """Return the trace records without a unique name. Their order is arbitrary."""
    in_shard = np.array([not file.is_module for file in view.all_files], bool)
    records = np.flatnonzero(in_shard[view.contexts.file_numbers]).tolist()
    counts, contexts = Counter(view.metadata.context_names if records else ()), view.contexts
    return [
        position
        for position in records
        if (name := contexts.names[position]) in ("", INLINER_KEY)
        or counts[name] > 1
        or contexts.repeat_counts[position]
    ]


def _find_unnamed_contexts(view: View, positions: list[int]) -> list[int]:
    """Return the unnamed records, and the inliner logs named only by their file."""
    records, file_numbers = set(_find_unnamed_records(view)), view.contexts.file_numbers
    names, modules = view.contexts.names, view.metadata.modules
    return [
        position
        for position in positions
        if position in records or not (names[position] or modules[file_numbers[position]].command)
    ]


def _align_by_data(a: View, b: View, left: list[int], right: list[int]) -> list[tuple[int, int]]:
    """Pair contexts by their first step, which no policy has influenced yet.

    If several contexts have the same first step, only identical ones are paired.
    """
    features = [name for name in find_comparable_features(a, b) if name not in a.added_keys]
    state = [name for name in features if name not in (get_roles(a).action, get_roles(b).action)]
    if not (left and right and state):
        return []
    sides = (a, left), (b, right)
    first_step_digests = [
        _group_by_digest(view, positions, [Field.ID, *state], all_steps=False)
        for view, positions in sides
    ]
    pairs, ambiguous_positions = [], (list[int](), list[int]())
    for digest in first_step_digests[0].keys() & first_step_digests[1].keys():
        positions_a, positions_b = first_step_digests[0][digest], first_step_digests[1][digest]
        if len(positions_a) == len(positions_b) == 1:
            pairs.append((positions_a[0], positions_b[0]))
        else:
            ambiguous_positions[0].extend(positions_a)
            ambiguous_positions[1].extend(positions_b)
    keys: list[Key] = [*features, *{Field.SCORE} & a.specs.keys() & b.specs.keys()]
    full_digests = [
        _group_by_digest(view, sorted(view_positions), keys, all_steps=True)
        for view, view_positions in zip((a, b), ambiguous_positions, strict=True)
    ]
    for digest, positions in full_digests[0].items():
        pairs += zip(positions, full_digests[1].get(digest, ()), strict=False)
    return pairs


def _group_by_digest(
    view: View, positions: list[int], keys: list[Key], *, all_steps: bool
) -> dict[bytes, list[int]]:
    """Group the contexts at `positions` by a digest of their first step or all steps."""
    contexts, position_array = view.contexts, np.array(positions, np.int64)
    counts = (
        contexts.lengths[position_array]
        if all_steps
        else np.minimum(contexts.lengths[position_array], 1)
    )
    context_positions = position_array.repeat(counts)
    steps = np.arange(len(context_positions)) - (counts.cumsum() - counts).repeat(counts)
    rows = view.select(
        view.get_rows(contexts.starts[context_positions] + steps), chunk_specs=view.specs
    )
    digests = defaultdict[int, xxh3_128](xxh3_128)
    for start, stop in rows.compute_chunk_bounds():
        serialized_rows = _serialize_rows(rows.select_chunk(start, stop).read(keys))
        for context_position, serialized_row in zip(
            context_positions[start:stop].tolist(), serialized_rows, strict=True
        ):
            digests[context_position].update(serialized_row)
    positions_by_digest = defaultdict(list)
    for context_position, digest in digests.items():
        positions_by_digest[digest.digest()].append(context_position)
    return positions_by_digest


def _serialize_rows(columns: Mapping[Key, Array]) -> list[bytes]:
    """Return each row's values as bytes that do not depend on the dtype's width."""

    def widen(values: Array) -> Array:
        return np.asarray(values).astype(np.float64 if values.dtype.kind == "f" else np.int64)

    parts = []
    for column in columns.values():
        entries = column if column.dtype == object else widen(column).reshape(len(column), -1)
        entries_with_flags = zip(entries, find_missing_rows(column).tolist(), strict=True)
        is_ragged = column.dtype == object
        parts.append(
            [
                b"" if is_missing else (widen(entry) if is_ragged else entry).tobytes()
                for entry, is_missing in entries_with_flags
            ]
        )
    return [b",".join(row) for row in zip(*parts, strict=True)]


def pair_names(
    names: Sequence[str], other_names: Sequence[str], name_map: NameMap | None = None
) -> dict[str, str]:
    """Return the other side's name for each of `names` that it has, after applying `name_map`.

    If no names are equal, wrappers such as those of `torch.compile` and DDP are ignored.
    """
    mapped_names = {name: map_name(name, name_map) for name in other_names}
    sources: dict[str, str] = {}
    for source, target in mapped_names.items():
        if sources.setdefault(target, source) != source:
            raise UsageError(
                f"name_map maps both {sources[target]!r} and {source!r} to {target!r}."
            )
    if pairs := {name: sources[name] for name in names if name in sources}:
        return pairs
    sources_by_bare_name = {remove_wrappers(target): source for target, source in sources.items()}
    if len(sources_by_bare_name) < len(sources):
        return {}
    return {
        name: sources_by_bare_name[key]
        for name in names
        if (key := remove_wrappers(name)) in sources_by_bare_name
    }


def map_name(name: str, name_map: NameMap | None) -> str:
    """Return the reference's name for the other side's `name`."""
    if name_map is None:
        return name
    if not (isinstance(name_map, Mapping) or callable(name_map)):
        raise UsageError(
            f"name_map must be a mapping or a function, got {type(name_map).__name__}."
        )
    target = name_map.get(name) if isinstance(name_map, Mapping) else name_map(name)
    return name if target is None else str(target)


def remove_wrappers(name: str) -> str:
    """Remove the path components that wrapper modules add to `name`."""
    return _WRAPPER_COMPONENTS.sub("", name)


def has_execution_order(names: Sequence[str]) -> bool:
    """Return whether `names` may be in the order in which a model computed the tensors.

    Parameters are not. Nor are sorted names, as from `jax.jit` or a safetensors file, unless they
    differ only in ascending numbers.
    """
    if 2 * sum(bool(_PARAMETER_NAME.search(name)) for name in names) > len(names):
        return False
    is_naturally_sorted = list(names) == sorted(names, key=make_natural_sort_key)
    if is_naturally_sorted and len({re.sub(r"\d+", "", name) for name in names}) <= 1:
        return True
    return not (is_naturally_sorted or list(names) == sorted(names))


def pair_observations(reference: View, other: View) -> tuple[Array, Array]:
    """Return the positions of corresponding observations, whatever filter or sort was applied."""
    in_order = np.arange(min(len(reference), len(other)))
    # Two selections of one log, such as log[:-1] and log[1:], pair by position.
    if reference.has_same_columns(other) and len(reference) == len(other):
        return in_order, in_order
    views = reference, other
    ids = [view.read([Field.ID])[Field.ID].ravel() for view in views]
    labels: Iterable[Iterable[Hashable]]
    if any(len(view.metadata.context_names) > 1 for view in views):
        labels = map(_iter_observation_labels, views, _label_files(*views), ids, strict=True)
    elif np.array_equal(ids[0][in_order], ids[1][in_order]):
        return in_order, in_order
    else:
        labels = (values.tolist() for values in ids)
    keys, other_keys = map(_number_duplicates, labels)
    other_positions = {key: position for position, key in enumerate(other_keys)}
    pairs = [
        (position, other_positions[key])
        for position, key in enumerate(keys)
        if key in other_positions
    ]
    if not pairs:
        return in_order, in_order
    table = np.array(pairs)
    return table[:, 0].copy(), table[:, 1].copy()


def _label_files(reference: View, other: View) -> tuple[Sequence[Hashable], Sequence[Hashable]]:
    """Return a label per file: its rank or name, or its number if the logs have none in common."""
    labels, other_labels = (
        label_by_rank([file.name for file in view.all_files]) for view in (reference, other)
    )
    if set(labels).isdisjoint(other_labels) and len(labels) == len(other_labels):
        return range(len(labels)), range(len(labels))
    return labels, other_labels


def _iter_observation_labels(
    view: View, file_labels: Sequence[Hashable], ids: Array
) -> Iterator[tuple[Hashable, str, int]]:
    """Yield the file's label, the context name and the id of each observation."""
    rows, context_names = to_row_array(view.rows), view.metadata.context_names
    columns = view.get_file_numbers(rows), view.get_context_numbers(rows), ids
    for file, context, observation_id in zip(*(column.tolist() for column in columns), strict=True):
        yield file_labels[file], context_names[context], observation_id


def _number_duplicates(labels: Iterable[Hashable]) -> Iterator[tuple[Hashable, int]]:
    counts = Counter[Hashable]()
    for label in labels:
        counts[label] += 1
        yield label, counts[label]
