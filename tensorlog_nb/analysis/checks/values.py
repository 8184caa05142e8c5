"""Checks of the values of features and actions."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np
from xxhash import xxh3_128_digest

from ...arrays.spec import Array
from ...core.advisors import get_roles
from ...core.catalog import Key
from ...core.index_columns import read_index_columns
from ...core.view import View
from ...stats.cells import find_positions_where
from ...stats.layers import get_summarized_tensors
from ...stats.sketches import compute_sketches
from ...text_formatting import format_count, format_list
from .findings import Finding, Severity


def check_illegal_actions(view: View) -> Iterator[Finding]:
    roles = get_roles(view)
    if (action := roles.action) is None or view.specs[action].size != 1:
        return
    if roles.mask and view.specs[action].dtype.kind in "iu":
        flags = view.map_chunks("Checking", partial(_flag_masked_actions, action, roles.mask))
        positions = np.flatnonzero(np.concatenate([np.zeros(0, bool), *flags]))
        reason = "The action names a candidate that is masked or does not exist."
    elif reason := roles.advisor.undefined_reason:
        positions = find_positions_where(view, [action], roles.advisor.find_undefined_actions)
    else:
        return
    if len(positions):
        title = format_count(len(positions), "illegal action")
        first = read_index_columns(view).find_first(positions)
        explanation = f"{reason} The first is in observation {first:,}."
        yield Finding(
            Severity.ERROR, "illegal-action", title, explanation, view[positions], [action]
        )


def _flag_masked_actions(action: str, mask: str, chunk: View) -> Array:
    columns = chunk.read([action, mask])
    actions = columns[action].ravel()
    indices, mask_rows = np.asarray(actions), np.ma.filled(columns[mask], 1).reshape(len(chunk), -1)
    is_in_range = (indices >= 0) & (indices < mask_rows.shape[1])
    is_legal = is_in_range.copy()
    is_legal[is_in_range] = mask_rows[is_in_range.nonzero()[0], indices[is_in_range]] != 0
    return np.asarray(~is_legal & ~np.ma.getmaskarray(actions))


def check_constant_features(view: View) -> Iterator[Finding]:
    names = [
        name
        for name in _get_comparable_features(view)
        if compute_sketches(view)[name].extent.is_constant
    ]
    if names and len(view) > 1:
        advice = ", but a model learns nothing from a constant" if get_roles(view).advisors else ""
        yield Finding(
            Severity.INFO,
            "constant",
            format_count(len(names), "constant feature"),
            f"{format_list(names)}. That is normal{advice}.",
            view,
            names,
        )


def check_duplicate_features(view: View) -> Iterator[Finding]:
    """Yield groups of equal features. Only those with equal extents are read, until they differ."""
    names_by_extent: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name in _get_comparable_features(view):
        spec, extent = view.features[name], compute_sketches(view)[name].extent
        if extent.count and not (extent.is_constant or spec.ragged):
            names_by_extent[spec.shape, extent].append(name)
    groups = [group for group in names_by_extent.values() if len(group) > 1]

    def digest_chunk(chunk: View) -> dict[Key, bytes]:
        columns = chunk.read([name for group in groups for name in group])
        return {
            key: xxh3_128_digest(_to_canonical_bytes(column)) for key, column in columns.items()
        }

    for chunk_digests in (
        view.sort_by_row().map_chunks("Checking", digest_chunk) if len(view) > 1 else ()
    ):
        subgroups: defaultdict[Hashable, list[str]] = defaultdict(list)
        for number, group in enumerate(groups):
            for name in group:
                subgroups[number, chunk_digests[name]].append(name)
        if not (groups := [group for group in subgroups.values() if len(group) > 1]):
            break
    for group in groups if len(view) > 1 else ():
        explanation = f"{format_list(group)} are equal in every observation."
        yield Finding(Severity.INFO, "duplicate", "Duplicated features", explanation, view, group)


def _get_comparable_features(view: View) -> list[str]:
    """Return the features, or none for a watched model, whose layers often repeat their input."""
    return [] if get_summarized_tensors(view) else list(view.features)


def _to_canonical_bytes(column: Array) -> bytes:
    wide_values = np.ma.filled(column, 0).astype(
        np.float64 if column.dtype.kind == "f" else np.int64
    )
    return wide_values.tobytes() + (
        np.ma.getmask(column).tobytes() if np.ma.is_masked(column) else b""
    )
