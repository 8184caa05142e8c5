"""Slicing, highlighting and dequantization of a displayed tensor, and their controls."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import ipywidgets
import numpy as np

from ..arrays.axes import format_subscript
from ..arrays.extent import Extent
from ..arrays.quantization import Quantization, dequantize_array
from ..arrays.tensor import Tensor
from ..errors import TensorLogError, UsageError
from ..query.ranges import Highlight, parse_quantization, parse_ranges
from ..query.slices import Subscript, parse_slice
from ..render.colormap import ColorScale
from ..render.elements import HeatMap, Notice, render_note
from ..render.tensors.layout import TensorRenderOptions
from ..render.tensors.tensor import render_tensor
from .controls import ControlFactory, set_visible
from .variables import render_python_hint
from .viewport import Frame, find_heat_map

_AXIS_SUFFIX = re.compile(r"(?:,\s*|\s+)axis\s*=?\s*(-?\d{1,3})$")


@dataclass(frozen=True)
class SliceOptions:
    """The options as typed text. Sliders and drags also edit `text`."""

    text: str = ""
    ranges: str = ""
    quantization: str = ""
    mode: Literal["auto", "numbers", "heat map"] = "auto"
    zoom_history: tuple[str, ...] = ()
    """The value of `text` before each zoom."""

    @property
    def key(self) -> Subscript:
        text = self.text.strip()
        return parse_slice(text if text[:1] == "[" else f"[{text}]") if text else ()

    def apply_to_tensor(self, tensor: Tensor) -> Tensor:
        quantization = self._get_quantization(tensor)
        # Per-axis scales refer to the unsliced tensor. Otherwise slicing first is cheaper.
        if quantization and quantization.axis is not None:
            tensor, quantization = tensor.dequantize(*quantization), None
        tensor = tensor.get_slice(self.key) if self.key else tensor
        return tensor.dequantize(*quantization) if quantization else tensor

    def is_valid_for(self, tensor: Tensor) -> bool:
        try:
            tensor.get_slice(self.key)
        except TensorLogError:
            return False
        return True

    def apply_edit(self, tensor: Tensor, **changes: Any) -> SliceOptions:
        """Return the options with `changes`, or raise if the text cannot be parsed.

        Valid text that does not fit `tensor` is accepted, so that the error replaces the frame.
        """
        new_options = replace(self, **changes)
        parse_ranges(new_options.ranges)
        new_options._get_quantization(tensor)
        is_same_slice = new_options.key == self.key
        return new_options if is_same_slice else replace(new_options, zoom_history=())

    def expand_key(self, tensor: Tensor) -> list[Any]:
        """Return one subscript per axis, even if `text` was typed for a tensor of another rank."""
        key = list(self.key)
        ellipsis_index = key.index(...) if ... in key else len(key)
        trailing_indices, ndim = key[ellipsis_index + 1 :], tensor.array.ndim
        return [
            *key[:ellipsis_index],
            *[slice(None)] * (ndim - ellipsis_index - len(trailing_indices)),
            *trailing_indices,
        ][:ndim]

    def set_axis(self, tensor: Tensor, axis: int, subscript: int | slice) -> SliceOptions:
        key = self.expand_key(tensor)
        if axis >= len(key):
            return self
        key[axis] = subscript
        return replace(self, text=format_subscript(tuple(key)))

    def zoom_in(self, tensor: Tensor, heat_map: HeatMap, *corners: list[float]) -> SliceOptions:
        """Slice to the region between two `corners`, which are fractions of `heat_map`."""
        if heat_map.region is None:
            return self
        low, high = np.sort(corners, axis=0) * heat_map.shades.shape[:2]
        rows, columns = (range(int(low[axis]), int(high[axis]) + 1) for axis in (0, 1))
        region, key = iter(heat_map.region(rows, columns)), []
        for subscript, length in zip(self.expand_key(tensor), tensor.array.shape, strict=True):
            indices: Any = range(length)[subscript]
            if isinstance(indices, range):
                indices = indices[next(region)]
            key.append(_to_slice(indices, length) if isinstance(indices, range) else indices)
        text = format_subscript(tuple(key))
        if text == self.text:
            return self
        return replace(self, text=text, zoom_history=(*self.zoom_history, self.text))

    def zoom_out(self) -> SliceOptions:
        return (
            replace(self, text=self.zoom_history[-1], zoom_history=self.zoom_history[:-1])
            if self.zoom_history
            else self
        )

    def render_frame(
        self,
        tensor: Tensor,
        expression: str,
        suffix: str,
        columns: int,
        extent: Extent | None = None,
    ) -> Frame:
        """Render a slice of `tensor`, named `expression + suffix`. `extent` fixes the scale."""
        try:
            result = self.apply_to_tensor(tensor)
        except TensorLogError as error:
            return [Notice("warning", "The options do not fit this tensor.", str(error))]
        quantization = self._get_quantization(tensor)
        scale = _compute_color_scale(extent, quantization) if extent and extent.finite else None
        highlight = Highlight(ranges) if (ranges := parse_ranges(self.ranges)) else None
        options = TensorRenderOptions(self.mode, highlight, scale, columns, show_indices=True)
        elements = render_tensor(result, options)
        if quantization:
            axis = "" if quantization.axis is None else f", axis={quantization.axis}"
            suffix += f".dequantize({quantization.scale}, {quantization.offset}{axis})"
        if self.key:
            suffix += format_subscript(self.key)
        notes = [render_python_hint(expression, suffix)]
        hints = ["Drag across the heat map to zoom in."] if find_heat_map(elements, 0) else []
        if self.zoom_history:
            hints.append("Double-click to zoom out.")
        if hints:
            notes.append(render_note(" ".join(hints)))
        # The notes come first, since a tall heat map would push them out of view.
        return [*elements[:1], *notes, *elements[1:]]

    def _get_quantization(self, tensor: Tensor) -> Quantization | None:
        """Parse "SCALE[, OFFSET][, axis=N]". Return None for blank text or a non-integer tensor."""
        text = self.quantization.strip()
        if not text or tensor.array.dtype.kind not in "iu":
            return None
        if match := _AXIS_SUFFIX.search(text):
            return Quantization(*parse_quantization(text[: match.start()]), int(match[1]))
        scale, offset = parse_quantization(text)
        if np.size(scale) > 1 or np.size(offset) > 1:
            raise UsageError(
                "A list of scales or offsets requires an axis, as in [0.1, 0.2], axis=0."
            )
        return Quantization(scale, offset, None)


def _compute_color_scale(extent: Extent, quantization: Quantization | None) -> ColorScale:
    """Return a scale that covers `extent` under every channel's scale and offset."""
    limits = np.array([extent.min, extent.max])
    if quantization:
        scale, offset, _ = quantization
        channel_limits = np.tile(limits, (max(np.size(scale), np.size(offset)), 1))
        limits = dequantize_array(channel_limits, scale, offset, 0)
    return ColorScale(limits.min(), limits.max())


def _to_slice(indices: range, length: int) -> slice:
    if indices == range(length):
        return slice(None)
    stop = indices[-1] + (1 if indices.step > 0 else -1)
    return slice(
        indices.start, stop if stop >= 0 else None, indices.step if indices.step != 1 else None
    )


class SliceControls:
    def __init__(
        self,
        controls: ControlFactory,
        update_state: Callable[..., None],
        get_tensor: Callable[[Any], Tensor],
    ) -> None:
        """Create controls for `state.slice`, which applies to `get_tensor(state)`."""
        self._controls = controls
        self._axis_controls: dict[int, tuple[Any, Any]] = {}

        def edit_options(
            transition: Callable[..., SliceOptions], *arguments: Any, **changes: Any
        ) -> None:
            def apply_transition(state: Any) -> Any:
                options = transition(state.slice, get_tensor(state), *arguments, **changes)
                return replace(state, slice=options)

            update_state(apply_transition)

        def make_control(widget_class: Any, role: str, option: str, **traits: Any) -> Any:
            return controls.make_widget(
                widget_class,
                role,
                lambda value: edit_options(SliceOptions.apply_edit, **{option: value}),
                **traits,
            )

        self._edit = edit_options
        self._boxes = {
            option: make_control(ipywidgets.Text, f"wide code {role}", option, placeholder=example)
            for role, option, example in [
                ("slice", "text", "[0, :8]"),
                ("ranges", "ranges", "highlight [lo, hi]"),
                ("quantization", "quantization", "scale, offset, axis=0"),
            ]
        }
        modes = ["auto", "numbers", "heat map"]
        self._mode = make_control(ipywidgets.ToggleButtons, "mode", "mode", options=modes)
        self._zoom_out_button = controls.make_widget(
            ipywidgets.Button, "zoom-out", partial(update_state, zoom_out), description="Zoom out"
        )
        self.widgets = [*self._boxes.values(), self._mode, self._zoom_out_button]
        self.sliders = controls.make_row()

    def sync_controls(self, options: SliceOptions, tensor: Tensor) -> None:
        controls, visible_widgets = self._controls, []
        for option, box in self._boxes.items():
            controls.set_text(box, getattr(options, option))
        set_visible(self._boxes["quantization"], tensor.array.dtype.kind in "iu")
        controls.set_traits(self._mode, value=options.mode)
        controls.set_traits(self._zoom_out_button, disabled=not options.zoom_history)
        for axis, subscript in enumerate(options.expand_key(tensor)):
            length = tensor.array.shape[axis]
            is_out_of_range = isinstance(subscript, int) and not -length <= subscript < length
            if length > 1 or is_out_of_range:
                slider, whole_axis_toggle = self._get_axis_controls(axis)
                controls.set_traits(slider, max=max(0, length - 1))
                if isinstance(subscript, int):
                    controls.set_traits(
                        slider, value=slider.max if is_out_of_range else subscript % length
                    )
                controls.set_traits(whole_axis_toggle, value=subscript == slice(None))
                visible_widgets += [slider, whole_axis_toggle]
        controls.set_traits(self.sliders, children=tuple(visible_widgets))

    def _get_axis_controls(self, axis: int) -> tuple[Any, Any]:
        if axis not in self._axis_controls:
            make_widget = self._controls.make_widget
            set_axis = partial(self._edit, SliceOptions.set_axis, axis)
            slider = make_widget(ipywidgets.IntSlider, "axis", set_axis, description=f"axis {axis}")
            whole_axis_toggle = make_widget(
                ipywidgets.ToggleButton,
                "whole",
                lambda is_whole: set_axis(slice(None) if is_whole else slider.value),
                description="all",
            )
            self._axis_controls[axis] = slider, whole_axis_toggle
        return self._axis_controls[axis]


def zoom_out(state: Any) -> Any:
    return replace(state, slice=state.slice.zoom_out()) if state.slice.zoom_history else state
