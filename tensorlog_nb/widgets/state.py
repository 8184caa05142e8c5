"""The browser's state, from which its frame, controls and traits are derived."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..core.catalog import Field, Key
from ..core.observation import Observation
from ..core.view import View, cache_per_view
from ..errors import UsageError
from ..query.filters import make_name_predicate
from ..render.elements import Element, Notice
from ..render.html.markup import Markup
from ..stats.layers import get_summarized_tensors
from .binning import BinningOptions
from .selection import FilterKind, ObservationFilter, Selection
from .slicing import SliceOptions
from .viewport import Frame, StepRange, WidgetState

LARGE_OBSERVATION_BYTES = 16 << 20
FEATURES_PER_PAGE = 8


class LogExpression(NamedTuple):
    """A Python expression for the browsed log."""

    expression: str = ""
    is_whole: bool = False
    """Whether `expression` is the whole log, of which the browser shows a selection."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BrowserState(WidgetState):
    selection: Selection
    index: int
    """The index of a selected observation, unless the selection is empty."""
    origin: View
    """The first view of the current run. Later views only append rows to it."""
    log_expression: LogExpression = field(default_factory=LogExpression)
    has_statistics: bool = False
    """Whether column histograms are available. A large log is first rendered without them."""
    has_non_finite_marks: bool = False
    """Whether the log has been scanned for NaNs and infinities, which the strip then marks."""
    is_following: bool = False
    finding_notices: Frame = ()
    """The finding about the first NaN of a followed log, which no overview has reported."""
    is_playing: bool = False
    annotation: tuple[int, Frame] | None = None
    """An index, and elements about the jump to it, shown above that observation."""
    restart_notice: Notice | None = None
    read_error_notice: Notice | None = None
    search_texts: Mapping[str, str] = field(default_factory=dict)
    strip_column: Key | None = None
    tab: str = ""
    what_if: tuple[int, Frame] | None = None
    """An index, and the result of recompiling with the opposite action there."""

    # Options of the Observation, Slice and Distribution tabs.
    name_filter: str = ""
    page: int = 0
    pinned: Observation | None = None

    tensor: str | None = None
    slice: SliceOptions = field(default_factory=SliceOptions)
    has_fixed_scale: bool = False

    column: Key | None = None
    binning: BinningOptions = field(default_factory=BinningOptions)
    scope: str = "log"

    @property
    def view(self) -> View:
        return self.selection.view

    @property
    def rank(self) -> int:
        return self.selection.get_rank(self.index)

    @property
    def step_range(self) -> StepRange:
        return StepRange(self.rank, len(self.selection), not has_large_observations(self.view))

    @property
    def is_at_end(self) -> bool:
        return self.rank >= len(self.selection) - 1

    @property
    def reference(self) -> Observation | None:
        """The observation to compare with: the pinned one, or else the previous selected one."""
        if self.pinned is not None or not self.rank:
            return self.pinned
        return self.view[self.selection.get_index(self.rank - 1)]

    @property
    def pages(self) -> list[list[str]]:
        """The features that match `name_filter`, grouped into pages for large observations."""
        names = list(filter(make_name_predicate(self.name_filter.strip()), self.view.features))
        return [
            names[start : start + FEATURES_PER_PAGE]
            for start in range(0, len(names), FEATURES_PER_PAGE)
        ]

    def go_to_rank(self, rank: int) -> BrowserState:
        return replace(self, index=self.selection.get_index(rank)) if len(self.selection) else self

    def go_to_index(self, index: int) -> BrowserState:
        if index not in self.selection:
            raise UsageError(
                f"Observation {index:,} is not selected.", "Remove the filter that excludes it."
            )
        return replace(self, index=index)

    def replace_selection(self, selection: Selection) -> BrowserState:
        """Set `selection`, and move to the next selected observation if `index` is excluded."""
        index = max(0, min(self.index, len(selection.view) - 1))
        state = replace(self, selection=selection, index=index)
        return state.go_to_rank(selection.get_rank(index))

    def replace_filter(
        self, kind: FilterKind, new_filter: ObservationFilter | None
    ) -> BrowserState:
        state = replace(self, annotation=None)
        return state.replace_selection(self.selection.replace_filter(kind, new_filter))

    def annotate_index(self, *elements: Element | Markup) -> BrowserState:
        return replace(self, annotation=(self.index, elements))

    def fill_defaults(self) -> BrowserState:
        """Return the state with defaults for options that are unset or absent from the view."""
        view, tabs, state = self.view, get_tab_names(self.view), self
        if not len(view):
            return self
        if self.tab not in tabs:
            state = replace(state, tab=tabs[0])
        if self.strip_column not in view.specs:
            state = replace(
                state, strip_column=self._get_default_column() if self.has_statistics else None
            )
        if state.tab == "Slice" and self.tensor not in view.features:
            names = [*filter(None, [self._get_informative_feature()]), *view.features]
            state = replace(state, tensor=max(names, key=lambda name: view.features[name].size))
        if state.tab == "Distribution" and self.column not in view.specs:
            state = replace(state, column=state.strip_column or self._get_default_column())
        return state

    def _get_informative_feature(self) -> str | None:
        if not self.has_statistics:
            return None
        from ..render.results.overview import select_example_feature

        return select_example_feature(self.view)

    def _get_default_column(self) -> Key | None:
        if Field.SCORE in self.view.specs:
            return Field.SCORE
        return self._get_informative_feature() or next(iter(self.view.features), None)


def get_or_compute[T](view: View, slot: Hashable, key: object, compute: Callable[[], T]) -> T:
    """Return `compute()`, cached in `view`. Each `slot` stores the result for its latest `key`."""
    entry: tuple[object, T] | None = view.cache.get(slot)
    if entry is None or entry[0] != key:
        entry = view.cache[slot] = key, compute()
    return entry[1]


@cache_per_view
def get_tab_names(view: View) -> tuple[str, ...]:
    availability = {
        "Layers": get_summarized_tensors(view),
        "Observation": True,
        "Source": view.recorders,
        "Slice": view.features,
        "Distribution": view.features,
    }
    return tuple(name for name, is_available in availability.items() if is_available)


def has_large_observations(view: View) -> bool:
    """Return whether one observation, such as a checkpoint, is too large to read per frame."""
    return view.estimated_nbytes > LARGE_OBSERVATION_BYTES * max(1, len(view))
