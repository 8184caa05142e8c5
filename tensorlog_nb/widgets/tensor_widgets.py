"""The standalone slicer and histogram widgets, for any tensor."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arrays.spec import Array
from ..arrays.summary import is_real
from ..arrays.tensor import Tensor
from ..errors import TensorLogError, UsageError
from ..render.components import render_name
from ..render.screen import screen
from ..stats.sketches import make_array_mapper
from .application import Application, DerivedTrait
from .binning import BinnedValues, BinningControls, BinningOptions, BinRange
from .slicing import SliceControls, SliceOptions, zoom_out
from .variables import find_variable, format_attribute_expression
from .viewport import Frame, WidgetState, find_heat_map

MAX_COMPARED_BYTES = 16 << 20


@dataclass(frozen=True, eq=False, kw_only=True)
class SlicerState(WidgetState):
    slice: SliceOptions = field(default_factory=SliceOptions)
    expression: str = ""
    """A Python expression for the input tensor."""


class Slicer(Application[SlicerState]):
    """A widget that slices, zooms, highlights and dequantizes a tensor. `tl.slicer` creates one.

    `tensor` is the input. `value` is the displayed slice, or None while the options do not fit
    the tensor. It can be observed.

    >>> tl.slicer(np.zeros((2, 3))).value.shape
    (2, 3)
    """

    value = DerivedTrait(
        lambda state: (state.slice.key, state.slice.quantization),
        lambda slicer, state: slicer._compute_value(state),
    )

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        super().__init__(SlicerState(columns=screen.columns))

    def _make_rows(self) -> list[Any]:
        self._slicing = SliceControls(self.controls, self.update_state, lambda _: self.tensor)
        self.viewport.command_handlers["zoom_out"], self.viewport.gesture_handlers["zoom"] = (
            zoom_out,
            self._zoom_to_region,
        )
        self.add_class("tl-auto-height")
        return [self.controls.make_row(*self._slicing.widgets), self._slicing.sliders]

    def _compute_value(self, state: SlicerState) -> Tensor | None:
        with suppress(TensorLogError):
            return state.slice.apply_to_tensor(self.tensor)
        return None

    def _zoom_to_region(
        self,
        state: SlicerState,
        displayed_state: SlicerState,
        map_index: int,
        *corners: list[float],
    ) -> SlicerState:
        if (heat_map := find_heat_map(self._render_frame(displayed_state), map_index)) is None:
            return state
        return replace(state, slice=displayed_state.slice.zoom_in(self.tensor, heat_map, *corners))

    def _resolve_variable_names(self, state: SlicerState) -> SlicerState:
        array = self.tensor.array

        def is_same_tensor(value: Any) -> bool:
            if type(value) is Tensor:
                return value.array is array
            # An ndarray was copied and may have changed since. It has no dequantize method.
            return (
                type(value) is type(array) is np.ndarray
                and (value.shape, value.dtype) == (array.shape, array.dtype)
                and array.nbytes <= MAX_COMPARED_BYTES
                and not state.slice.quantization.strip()
                and value.tobytes() == array.tobytes()
            )

        expression = find_variable(is_same_tensor) or format_attribute_expression(self, "tensor")
        return state if expression == state.expression else replace(state, expression=expression)

    def _render_frame(self, state: SlicerState) -> Frame:
        return state.slice.render_frame(self.tensor, state.expression, "", state.columns)

    def _sync_controls(self, state: SlicerState) -> None:
        self._slicing.sync_controls(state.slice, self.tensor)


@dataclass(frozen=True, eq=False, kw_only=True)
class HistogramState(WidgetState):
    binning: BinningOptions = field(default_factory=BinningOptions)
    range: BinRange | None = None


class Histogram(Application[HistogramState]):
    """A widget with the histogram of a tensor. `tl.histogram` creates one.

    `selection` is a mask of the elements in the selected range, or None. It can be observed.

    >>> tl.histogram(np.arange(100)).selection is None
    True
    """

    selection = DerivedTrait(
        lambda state: state.range, lambda widget, state: widget._compute_mask(state.range)
    )

    def __init__(self, tensor: Tensor) -> None:
        if not is_real(tensor.array.dtype):
            raise UsageError(f"A histogram requires a real dtype, got {tensor.array.dtype}.")
        self._tensor, self._distribution = tensor, BinnedValues(make_array_mapper(tensor.array))
        super().__init__(HistogramState(columns=screen.columns))

    def _make_rows(self) -> list[Any]:
        distribution = self._distribution
        self._binning = BinningControls(
            self.controls,
            self.update_state,
            lambda state, *ends: replace(
                state, range=distribution.make_range(state.binning, *ends)
            ),
        )
        self.viewport.gesture_handlers["range"] = lambda state, displayed_state, *fractions: (
            replace(
                state, range=distribution.make_range_from_drag(displayed_state.binning, *fractions)
            )
        )
        self.add_class("tl-auto-height")
        return [self.controls.make_row(*self._binning.widgets)]

    def _compute_mask(self, selected_range: BinRange | None) -> Array | None:
        if selected_range is None:
            return None
        array = self._tensor.array
        return np.asarray(selected_range.contains_values(np.asarray(array)) & ~np.ma.getmask(array))

    def _render_frame(self, state: HistogramState) -> Frame:
        title = [render_name(self._tensor.name or "", 80, "title")]
        return self._distribution.render_frame(title, state.binning, state.range)

    def _sync_controls(self, state: HistogramState) -> None:
        self._binning.sync_controls(self._distribution, state.binning, state.range)
