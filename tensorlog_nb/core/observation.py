"""One step of a log."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays.column_buffers import LazyColumnMapping
from ..arrays.result import Displayable
from ..arrays.spec import Array, TensorSpec
from ..arrays.tensor import Tensor, make_feature_tensor
from ..errors import UnknownNameError
from .base_view import BaseView
from .catalog import Features, Field, Key
from .trail import Location, get_user_location


class Observation[V: BaseView = Any](Displayable, Mapping[str, Tensor]):
    """One step of a log: a mapping from each feature's name to its `Tensor`.

    `log[17]` returns one, and a policy receives one. Its values are in memory, so they outlive the
    file. Only a large checkpoint reads each tensor on demand.

    >>> step = tl.load(tl.sample("inline"))[3]
    >>> step.id, step["cost_estimate"].shape
    (3, (1,))
    """

    def __init__(self, view: V | Callable[[], V], position: int, columns: Any, entry: int) -> None:
        self._view = view
        self.position = position
        self._columns = columns
        self._entry = entry

    @cached_property
    def view(self) -> V:
        return self._view if isinstance(self._view, BaseView) else self._view()

    @property
    def row(self) -> int:
        """The observation's index in the whole log."""
        return int(self.view.rows[self.position])

    @cached_property
    def context(self) -> str:
        """The raw name of its context."""
        return self.view.metadata.context_names[int(self.view.get_context_numbers(self.row))]

    @property
    def file(self) -> str:
        """The path of the file that contains it."""
        return self.view.log_index.get_file(self.row).path

    @cached_property
    def module(self) -> str:
        """The name of its module, which in a corpus is the file's path relative to the root."""
        number = int(self.view.get_file_numbers(self.row))
        return self.view.metadata.modules[number].name or self.view.all_files[number].name

    @cached_property
    def id(self) -> int:
        """Its id within its context, as recorded."""
        return int(self._columns[Field.ID][self._entry])

    @property
    def score(self) -> Any:
        """A number, a tensor if the score has several elements, or None."""
        if Field.SCORE not in self.specs:
            return None
        values = self._columns[Field.SCORE][self._entry, ...]
        if np.ma.is_masked(values):
            return None
        name = self.specs[Field.SCORE].name
        return np.asarray(values).flat[0] if values.size == 1 else Tensor(np.asarray(values), name)

    @cached_property
    def specs(self) -> Mapping[Key, TensorSpec]:
        """The specs of the features that it has, with their actual shapes."""
        specs = self.view.log_index.get_specs(self.view.rows[self.position : self.position + 1])
        own_specs = dict(specs)
        for key, spec in specs.items():
            if (
                isinstance(self._columns, LazyColumnMapping)
                and key not in self.view.log_index.added_columns
            ):
                continue
            column = self._columns[key]
            if key is Field.SCORE or (type(column) is np.ndarray and column.dtype != object):
                continue
            if (entry := column[self._entry]) is None or np.ma.is_masked(entry):
                del own_specs[key]
            elif spec.ragged:
                own_specs[key] = replace(spec, shape=entry.shape)
        return own_specs

    @property
    def location(self) -> Location | None:
        """Its line in the user's source, if recorded: that of its first NaN, if it has one."""
        event = self.view.trail.get_primary_event(self.row)
        location = get_user_location(event.stack) if event else None
        return location if location and location.line else None

    @property
    def time(self) -> float | None:
        """Its start time in seconds since 1970, if recorded."""
        return next((event.time for event in self.view.trail.get_events(self.row)), None)

    @property
    def caller(self) -> str | None:
        """The demangled name of the calling function, from the remarks."""
        return self._get_remark_field("caller")  # type: ignore[no-any-return]

    @property
    def callee(self) -> str | None:
        """The demangled name of the called function."""
        return self._get_remark_field("callee")  # type: ignore[no-any-return]

    @property
    def inlined(self) -> bool | None:
        """Whether inlining succeeded."""
        return self._get_remark_field("inlined")  # type: ignore[no-any-return]

    @property
    def ambiguous(self) -> bool:
        """Whether several remarks matched, so that none was used."""
        return bool(self._get_remark_field("ambiguous"))

    @property
    def features(self) -> Features:
        """The `TensorSpec` of each feature that this observation has."""
        return Features(self.specs, {} if callable(self._view) else self.view.metadata.features)

    def array(self, name: str) -> Array:
        """Return the values of feature `name` as a plain array."""
        spec = self.specs.get(name) or self.features[name]
        column = self._columns[name]
        values = column[self._entry] if column.dtype == object else column[self._entry, ...]
        return np.asarray(values, spec.dtype)

    def _get_remark_field(self, name: str) -> Any:
        return next(
            (event.get_column_value(name) for event in self.view.trail.get_events(self.row)), None
        )

    def __getitem__(self, name: str) -> Tensor:
        if callable(self._view):
            return Tensor(self.array(name), name)
        if name in self.specs:
            info = self.view.get_feature_info(name, self.row)
            return make_feature_tensor(self.array(name), name, info, self.view.origin)
        if self.view.keys_by_name.get(name) is Field.SCORE and self.score is not None:
            values = np.asarray(self._columns[Field.SCORE][self._entry, ...])
            return Tensor(values, name, origin=self.view.origin)
        raise UnknownNameError.from_known_names("feature", str(name), self)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.specs

    def __iter__(self) -> Iterator[str]:
        return iter(self.features)

    def __len__(self) -> int:
        return len(self.features)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Observation):
            return NotImplemented
        return other.view.has_same_data(self.view) and other.row == self.row

    def __hash__(self) -> int:
        return hash((id(self.view.log_index.blocks), self.row))

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)
