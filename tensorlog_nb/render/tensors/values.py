"""Selection of how a tensor's values are drawn: as numbers, a heat map, a line plot or an image."""

import math
from dataclasses import replace

from ...arrays.extent import Extent
from ...arrays.summary import Summary
from ...arrays.tensor import Tensor
from ..colormap import ColorScale
from ..elements import Element
from .heat_maps import render_heat_map
from .image_tensors import infer_image_layout, is_image_like, render_images
from .layout import PanelLayout, TensorRenderOptions
from .listing import render_listing
from .number_grids import render_number_grids

MAX_SIDE = 40
MAX_NUMBERS = 700
MAX_NUMBER_PANELS = 64
MAX_VECTOR_NUMBERS = 200
MAX_NUMBERS_ON_REQUEST = 2500
MAX_LISTED_NUMBERS = 10_000


def render_values(tensor: Tensor, summary: Summary, options: TensorRenderOptions) -> list[Element]:
    """Render the values of a real-valued `tensor` with more than one element."""
    extent, limits = summary.extent, tensor.display_options.limits
    if isinstance(limits, tuple):
        options = replace(options, scale=ColorScale(*limits))
    kind = (options.mode != "auto" and options.mode.replace(" ", "")) or tensor.display_options.kind
    layout = PanelLayout.from_tensor(tensor)
    if kind is None:
        kind = _select_display_kind(layout, extent, options)
    if kind == "image" and layout.rows is not None:
        return render_images(
            replace(infer_image_layout(tensor), is_pooled=options.is_pooled), extent, options
        )
    if kind != "numbers":
        is_line = kind == "line"
        return render_heat_map(
            replace(PanelLayout.from_tensor(tensor, is_line=is_line), is_pooled=options.is_pooled),
            summary,
            options,
            is_line=is_line,
        )
    if tensor.size > MAX_NUMBERS_ON_REQUEST:
        print_options = {"linewidth": options.columns, "threshold": MAX_LISTED_NUMBERS}
        return render_listing(tensor, print_options, options.highlight, list_all=False)
    scale = options.scale or ColorScale.from_values(extent, tensor.array)
    return render_number_grids(layout, None if limits == "panel" else scale, options)


def _select_display_kind(layout: PanelLayout, extent: Extent, options: TensorRenderOptions) -> str:
    tensor = layout.tensor
    if layout.rows is None:
        if tensor.size <= MAX_VECTOR_NUMBERS:
            return "numbers"
        return "heatmap" if tensor.dtype == bool else "line"
    sides = [tensor.shape[axis] for axis in (layout.rows, layout.columns) if axis is not None]
    has_few_panels = tensor.size <= MAX_NUMBER_PANELS * math.prod(sides)
    if has_few_panels and max(sides) <= MAX_SIDE and tensor.size <= MAX_NUMBERS:
        return "numbers"
    if tensor.ndim < 3:
        return "heatmap"
    has_marks = options.highlight or options.changed is not None
    has_requested_axes = (tensor.display_options.rows, tensor.display_options.columns) != (
        None,
        None,
    )
    return (
        "image"
        if not (has_marks or has_requested_axes) and is_image_like(tensor, extent)
        else "heatmap"
    )
