"""The fields of a view, and the operations on them that read no tensor data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np
from xxhash import xxh3_64_hexdigest

from ..arrays.result import Displayable
from ..arrays.spec import Array, FeatureInfo, TensorSpec
from ..arrays.tensor import TensorOrigin
from ..demangling import format_context_name
from ..errors import OutOfRangeError, Problem, UnknownNameError, UsageError
from ..runtime.executor import LOCAL_EXECUTOR, Executor
from ..text_formatting import format_count, make_unique_name
from .catalog import Features, Field, Key
from .columns import (
    Labels,
    VirtualColumn,
    build_added_column,
    build_context_column,
    build_trail_columns,
)
from .index import LogFile, LogIndex, Rows, is_ascending, to_row_array
from .metadata import Metadata
from .module_attributes import narrow_attributes
from .skipped import SkippedData
from .trail import Recorder, TraceEvent, Trail


def _reject_unwrapped_view(view: BaseView) -> Any:
    raise AssertionError("this view was never wrapped in a Log, so it has no log_factory")


class Access(NamedTuple):
    """What this process may do with a log, and where the work runs. It is never saved."""

    executor: Executor = LOCAL_EXECUTOR
    source_roots: tuple[str, ...] = ()
    """The directories from which the user allows source files to be read."""
    is_trusted: bool = False
    """Whether the commands that the log records may be run."""
    capture_callbacks: Any = None
    """The policy and the score function of a capture made in this process."""
    log_factory: Callable[[Any], Any] = _reject_unwrapped_view
    """Wraps a view in the public `Log`, which this layer cannot import."""


@dataclass(frozen=True, eq=False, repr=False)
class BaseView[L = Any](Displayable):
    """The base class of `View`, on which `Contexts` and `Observation` depend."""

    log_index: LogIndex
    metadata: Metadata
    access: Access = field(default_factory=Access)
    is_unmodified: bool = True
    """Whether the columns and the metadata are exactly those of the file."""
    selected_rows: Rows | None = None
    """None for the whole log."""
    context_numbers: Array | None = None
    file_numbers: Array | None = None
    """These two are set if the view includes contexts or files that have none of its rows."""
    name: str | None = None
    """The name of its context, if the view is an entry of `log.contexts`."""
    offset: int = 0
    chunk_specs: Mapping[Key, TensorSpec] | None = None
    """A chunk starts at `offset` in its parent view, and has all the parent's columns."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the fields, without cached values."""
        return {view_field.name: vars(self)[view_field.name] for view_field in fields(self)}

    def to_log(self) -> L:
        return cast(L, self.access.log_factory(self))

    @property
    def is_whole(self) -> bool:
        return self.selected_rows is None

    @cached_property
    def rows(self) -> Rows:
        return range(len(self.log_index)) if self.selected_rows is None else self.selected_rows

    @cached_property
    def cache(self) -> dict[object, Any]:
        """The cached results of analyses of this view."""
        return {}

    def __len__(self) -> int:
        return len(self.rows)

    def __contains__(self, name: object) -> bool:
        return name in self.features

    @cached_property
    def specs(self) -> Mapping[Key, TensorSpec]:
        """The spec of every column: the features, the ids and any score."""
        # A log that was saved in another order is a selection, but has every row.
        is_all = self.file_numbers is not None and len(self) == len(self.log_index) > 0
        return self.chunk_specs or self.log_index.get_specs(None if is_all else self.selected_rows)

    @cached_property
    def features(self) -> Features:
        return Features(self.specs, self.metadata.features)

    @cached_property
    def keys_by_name(self) -> dict[str, Key]:
        """The key of each feature, and of the score under its name and "score" if they are free."""
        names: dict[str, Key] = {name: name for name in self.features}
        if score := self.specs.get(Field.SCORE):
            fallback_name = make_unique_name("score", names)
            free_names = [name for name in (score.name, "score") if name not in names]
            names |= dict.fromkeys(free_names or [fallback_name], Field.SCORE)
        return names

    @cached_property
    def names_by_key(self) -> dict[Key, str]:
        """A unique name for each feature, and then for the score."""
        names: dict[Key, str] = {}
        for name, key in self.keys_by_name.items():
            names.setdefault(key, name)
        return names

    def get_key(self, name: str) -> Key:
        if name not in self.keys_by_name:
            raise UnknownNameError.from_known_names("feature", name, self.keys_by_name)
        return self.keys_by_name[name]

    @property
    def total_length(self) -> int:
        """The number of observations in the whole log."""
        return len(self.log_index)

    @property
    def all_files(self) -> Sequence[LogFile]:
        """The files of the whole log, including those outside the selection."""
        return self.log_index.files

    @property
    def ignored_file_count(self) -> int:
        """The number of files in the log's directories that are not logs."""
        return self.log_index.ignored_file_count

    @property
    def origin(self) -> TensorOrigin:
        return self.log_index.origin

    @property
    def recorders(self) -> frozenset[Recorder]:
        return self.log_index.recorders

    @property
    def trail(self) -> Trail:
        return self.log_index.trail

    @property
    def added_keys(self) -> Collection[Key]:
        """The keys of the columns that were added after loading."""
        return self.log_index.added_columns.keys()

    @cached_property
    def estimated_nbytes(self) -> int:
        total_nbytes = sum(block.nbytes for block in self.log_index.blocks)
        return total_nbytes * len(self) // max(1, self.total_length)

    def has_same_data(self, other: BaseView) -> bool:
        """Return whether both views select from one load of a log."""
        return self.log_index.blocks is other.log_index.blocks

    def has_same_columns(self, other: BaseView) -> bool:
        """Return whether both views also share every added column."""
        return self.log_index is other.log_index

    def get_context_numbers(self, rows: int | Rows) -> Array:
        """Return the number of the context that contains each of `rows`."""
        return self.log_index.get_context_numbers(
            to_row_array(rows) if isinstance(rows, range) else rows
        )

    def get_file_numbers(self, rows: int | Array) -> Array:
        """Return the number of the file that contains each of `rows`."""
        return self.log_index.get_file_numbers(rows)

    def get_corpus_file_name(self, row: int) -> str | None:
        """Return the name of the file that contains `row`, or None if the log has one file."""
        return self.log_index.get_file(row).name if len(self.all_files) > 1 else None

    def get_context_ends(self, context_numbers: Array) -> Array:
        """Return the row after the last row of each context, in the whole log."""
        return np.asarray(self.log_index.context_bounds[context_numbers + 1])

    @property
    def problems(self) -> list[Problem]:
        return list(self.log_index.problems)

    @property
    def unloaded_data(self) -> Sequence[SkippedData]:
        """The files and entries that may contain tensors but were not loaded."""
        return self.log_index.skipped

    @cached_property
    def events(self) -> list[TraceEvent]:
        """The trail events of its observations, in chronological order."""
        events = self.log_index.trail.events
        if self.is_whole or not events:
            return events
        is_selected = np.isin([event.row for event in events], to_row_array(self.rows))
        return [
            event for event, is_kept in zip(events, is_selected.tolist(), strict=True) if is_kept
        ]

    @cached_property
    def columns(self) -> dict[str, VirtualColumn]:
        """The columns that describe each observation, other than its features, id and score."""
        log_index = self.log_index
        return {
            "file": VirtualColumn(
                lambda rows: Labels.from_indices(
                    log_index.file_names, log_index.get_file_numbers(rows)
                ),
                is_in_tables=len(log_index.files) > 1,
                get_alias=lambda name: log_index.paths_by_name[name],
            ),
            "context": build_context_column(
                self.metadata.context_names, log_index.get_context_numbers
            ),
            "index": VirtualColumn(np.asarray, is_in_tables=False),
            **build_trail_columns(log_index.recorders, log_index.lazy_trail),
        }

    @cached_property
    def unfinished_contexts(self) -> Array:
        """The numbers of the contexts that did not end at their last logged observation."""
        results = self.metadata.results.items()
        return np.array([number for number, result in results if result is None], np.int64)

    def compute_functions_digest(self, module_number: int) -> str:
        """Return a digest of a module's function names, or "" if they are unnamed."""
        first, stop = [*self.log_index.file_starts[module_number : module_number + 2], None][:2]
        names = "\n".join(self.metadata.context_names[first:stop]).strip()
        digest = names and xxh3_64_hexdigest(names.encode(errors="replace"))
        stored_digest = self.metadata.modules[module_number].details.functions_digest
        return digest if stored_digest is None else stored_digest

    def format_context_label(self, number: int) -> str:
        """Return a context's display name. An unnamed one in a corpus has its file's."""
        name, log_index = self.metadata.context_names[number], self.log_index
        if len(log_index.files) > 1 and not name:
            return log_index.file_names[int(log_index.context_files[number])]
        return format_context_name(name)

    def select(self, rows: Rows, **view_fields: Any) -> Self:
        """Select `rows` of the log. `view_fields` sets the fields after `selected_rows`."""
        view_fields.setdefault("name", self.name)
        view = type(self)(
            self.log_index, self.metadata, self.access, self.is_unmodified, rows, **view_fields
        )
        # A chunk keeps the attributes of its view, so that all chunks are treated alike.
        return view if view.chunk_specs else view._narrow_attributes()

    def select_all(self) -> Self:
        """Return the whole log that this view selects from."""
        view = type(self)(self.log_index, self.metadata, self.access, self.is_unmodified)
        return view._narrow_attributes()

    def get_feature_info(self, name: str, row: int) -> FeatureInfo | None:
        """Return the attributes of feature `name` in the file that contains `row`."""
        info = self.metadata.features.get(name)
        if name not in self.metadata.divergent_features:
            return info
        return self.metadata.modules[int(self.get_file_numbers(row))].features.get(name, info)

    def _narrow_attributes(self) -> Self:
        if not (self.metadata.divergent_roles or self.metadata.divergent_features):
            return self
        file_numbers = np.unique(self.get_file_numbers(to_row_array(self.rows))).tolist()
        modules = [self.metadata.modules[number] for number in file_numbers]
        return replace(self, metadata=narrow_attributes(self.metadata, modules))

    def with_metadata(self, **changes: Any) -> Self:
        return replace(self, metadata=replace(self.metadata, **changes), is_unmodified=False)

    def with_roles(self, roles: Mapping[str, Any]) -> Self:
        """Return the view with `roles` added or replaced."""
        divergent_roles = self.metadata.divergent_roles.difference(roles)
        return self.with_metadata(
            roles={**self.metadata.roles, **roles}, divergent_roles=divergent_roles
        )

    def with_log_index(self, **changes: Any) -> Self:
        """Return the view with `changes` to its index, which must not move any row."""
        return replace(self, log_index=self.log_index.with_changes(**changes))

    def with_access(self, **changes: Any) -> Self:
        return replace(self, access=self.access._replace(**changes))

    def with_column(self, name: str, values: Any) -> Self:
        """Add a column, replacing an added one of that name so that a cell can be rerun."""
        if not isinstance(name, str):
            raise UsageError(f"The column name must be a string, got {name!r}.")
        is_recorded = name in self.log_index.get_specs(None) or name in self.keys_by_name
        if is_recorded and name not in self.log_index.added_columns:
            raise UsageError(f"The log already has {name!r}.", "Choose another column name.")
        added_columns = {
            **self.log_index.added_columns,
            name: build_added_column(name, values, to_row_array(self.rows)),
        }
        return replace(self.with_log_index(added_columns=added_columns), is_unmodified=False)

    def with_scores(self, scores: VirtualColumn, protected_paths: Sequence[str]) -> Self:
        """Replace the score column. Saving the result never overwrites `protected_paths`."""
        added_columns = {**self.log_index.added_columns, Field.SCORE: scores}
        unread_paths = [*self.log_index.unread_paths, *protected_paths]
        return self.with_log_index(added_columns=added_columns, unread_paths=unread_paths)

    def sort_by_row(self) -> Self:
        """Return the same observations in file order, which is the fastest to read."""
        if is_ascending(self.rows):
            return self
        return replace(self, selected_rows=np.sort(self.rows))

    def normalize_position(self, position: int) -> int:
        """Convert a negative `position` to a positive one, and check its range."""
        if not -len(self) <= position < len(self):
            raise make_position_error(position, len(self))
        return position % len(self)

    def get_rows(self, positions: Array) -> Array:
        return positions + self.rows.start if isinstance(self.rows, range) else self.rows[positions]


def make_position_error(position: int, count: int) -> OutOfRangeError:
    return OutOfRangeError(
        f"There is no observation {position}: the log has {format_count(count, 'observation')}."
    )
