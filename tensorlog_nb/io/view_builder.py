"""Concatenates the indexes and metadata of several files into one view."""

from array import array
from collections.abc import Iterable, Sequence
from copy import replace
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np

from ..arrays.spec import Array, Schema
from ..core.advisors import ADVISORS
from ..core.index import Block, LogFile, LogIndex, Rows, to_row_array
from ..core.metadata import Metadata, Module, PartLink
from ..core.module_attributes import ModuleAttributes, get_module_attributes, merge_attributes
from ..core.skipped import SkippedData
from ..core.trail import LazyTrail
from ..core.view import View
from ..errors import Problem
from ..text_formatting import format_list


def concatenate_views(views: Iterable[View]) -> View:
    """Concatenate `views` without retaining them. A single view is returned unchanged."""
    remaining_views = iter(views)
    if len(first_views := list(islice(remaining_views, 2))) == 1:
        return first_views[0]
    builder, unread_paths = ViewBuilder(), list[str]()
    for view in chain(first_views, remaining_views):
        index = view.log_index
        builder.add_contexts(
            view.metadata, index.files, index.file_starts, index.context_starts, view.selected_rows
        )
        builder.schemas += index.schemas
        builder.blocks += index.blocks
        builder.problems += index.problems
        builder.skipped += index.skipped
        builder.trails.append((builder.row_count, index.lazy_trail))
        builder.row_count += len(index)
        unread_paths += index.unread_paths
    return builder.build_view(unread_paths=unread_paths)


def remove_part_links(view: View) -> View:
    """Clear the links between joined table parts, so that the next save does not store them."""
    modules, warnings = view.metadata.modules, dict(view.metadata.warnings)
    if not any(module.details.part_link for module in modules):
        return view
    saved_count = sum({module.details.table_row_count or 0 for module in modules})
    if len(view) < saved_count:
        warnings["Parts of the table are missing"] = (
            f"These files contain {len(view):,} of the {saved_count:,} saved observations."
        )
    modules = [
        replace(module, details=replace(module.details, part_link=None, table_row_count=None))
        for module in modules
    ]
    return replace(view, metadata=replace(view.metadata, modules=modules, warnings=warnings))


class ViewBuilder:
    """Accumulates the fields of a `LogIndex` and its `Metadata`."""

    def __init__(self) -> None:
        self.row_count = 0
        self.schemas, self.blocks = list[Schema](), list[Block]()
        self.problems, self.skipped = list[Problem](), list[SkippedData]()
        self.trails: list[tuple[int, LazyTrail]] = []
        self.warnings: dict[str, str] = {}
        self._files, self._file_starts = list[LogFile](), list[int]()
        self._modules, self._attributes = list[Module](), list[ModuleAttributes]()
        self._context_names, self._context_starts = list[str](), array("q")
        self._by_context: dict[str, Any] = {"results": {}, "steps": {}, "repeats": {}}
        self._median_lengths: set[int | None] = set()
        self._row_orders: list[tuple[int, Array]] = []

    def add_contexts(
        self,
        metadata: Metadata,
        files: Sequence[LogFile],
        file_starts: Sequence[int],
        context_starts: Sequence[int],
        row_order: Rows | None = None,
    ) -> None:
        """Append contexts whose rows start at `self.row_count`."""
        link = self._get_part_link(metadata)
        # Each is 1 if the first module or context continues the previous one, and otherwise 0.
        module_overlap, context_overlap = int(link in ("module", "context")), int(link == "context")
        first_context = len(self._context_names) - context_overlap
        if module_overlap:
            self._files[-1] = self._files[-1].concatenate(files[0])
        if context_overlap:
            self._by_context["results"].pop(first_context, None)
        modules = metadata.modules[module_overlap:]
        self._modules += modules
        self._attributes += [get_module_attributes(metadata, module) for module in modules]
        self._files += files[module_overlap:]
        self._file_starts += [first_context + start for start in file_starts[module_overlap:]]
        self._context_names += metadata.context_names[context_overlap:]
        starts = np.array(context_starts[context_overlap:], np.int64) + self.row_count
        self._context_starts.frombytes(starts.tobytes())
        for field_name, values in self._by_context.items():
            for index, value in getattr(metadata, field_name).items():
                if index < len(context_starts):
                    values[first_context + index] = value
        self.warnings |= metadata.warnings
        if files:
            self._median_lengths.add(metadata.median_steps)
        if row_order is not None:
            self._row_orders.append((self.row_count, to_row_array(row_order)))

    def build_view(self, **index_fields: Any) -> View:
        log_index = LogIndex(
            files=self._files,
            file_starts=self._file_starts,
            context_starts=self._context_starts,
            schemas=self.schemas,
            blocks=self.blocks,
            problems=list(dict.fromkeys(self.problems)),
            skipped=self.skipped,
            lazy_trail=LazyTrail.concatenate(self.trails),
            **index_fields,
        )
        if names := log_index.split_feature_names:
            self.warnings["Some features are split in two"] = (
                f"{format_list(names)}: the dtype varies, and no single dtype represents every "
                "value exactly. The column of the second dtype has the suffix _2."
            )
        metadata = Metadata(
            self._modules,
            self._context_names,
            warnings=self.warnings,
            median_steps=self._median_lengths.pop() if len(self._median_lengths) == 1 else None,
            **self._by_context,
        )
        view = View(log_index, _add_role_warning(self._merge_attributes(metadata, log_index)))
        if not self._row_orders:
            return view
        rows = np.arange(self.row_count)
        for first_row, order in self._row_orders:
            rows[first_row : first_row + len(order)] = first_row + order
        contexts, files = np.arange(len(self._context_names)), np.arange(len(self._files))
        return view.select(rows, context_numbers=contexts, file_numbers=files)

    def _merge_attributes(self, metadata: Metadata, log_index: LogIndex) -> Metadata:
        attributes = self._attributes or [ModuleAttributes({}, {})]
        if attributes.count(attributes[0]) == len(attributes):
            roles, features = attributes[0]
            return replace(metadata, roles=roles, features=features)
        feature_keys = [
            log_index.get_specs(range(start, stop)) if start < stop else {}
            for start, stop in pairwise(log_index.file_bounds.tolist())
        ]
        return merge_attributes(metadata, attributes, feature_keys)

    def _get_part_link(self, next_metadata: Metadata) -> PartLink | None:
        """Return what `next_metadata` continues, if it is the next part of a partitioned table."""
        if not (next_metadata.modules and self._context_names):
            return None
        last, first = self._modules[-1], next_metadata.modules[0]
        if not last.details.part_link or last.name != first.name:
            return None
        link = first.details.part_link
        if link == "context" and [*next_metadata.context_names[:1]] != self._context_names[-1:]:
            # The part in between is missing.
            return "module"
        return link


def _add_role_warning(metadata: Metadata) -> Metadata:
    """Warn about roles that apply to some files only, unless an advisor defines them anyway."""
    roles = {
        role
        for module in (metadata.modules if metadata.divergent_roles else ())
        for role, value in module.roles.items()
        if not any(getattr(advisor, role, None) == value for advisor in ADVISORS)
    }
    if not roles:
        return metadata
    text = (
        f"They differ in {format_list(sorted(roles))}, so these roles apply only to each file "
        "alone (log.files). Set them for all files with log.with_roles."
    )
    warnings = {**metadata.warnings, "The files were saved with different roles": text}
    return replace(metadata, warnings=warnings)
