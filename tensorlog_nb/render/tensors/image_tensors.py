"""Images, image batches and first-layer kernels, in true color and aspect ratio."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arrays.extent import Extent, get_unmasked_values
from ...arrays.spec import Array
from ...arrays.tensor import Tensor
from ..colormap import BLANK, LEVELS, ColorScale
from ..elements import Element, Line
from ..number_formatting import format_number
from ..pooling import compute_block_means, compute_block_shape, downsample_values, sample_values
from .layout import PanelLayout, TensorRenderOptions, format_element_value
from .legends import render_legend, render_special_keys
from .panels import PanelArrangement, PanelCells, arrange_facets
from .sheets import arrange_sheet

MAX_IMAGES = 128
MAX_KERNEL_SIDE = 16
MIN_IMAGE_SIDE = 16
# Each pair is (maximum image count, maximum rows and columns of pixels in an image).
IMAGE_RESOLUTIONS = ((1, (512, 768)), (8, (256, 256)), (64, (128, 128)), (MAX_IMAGES, (80, 80)))
# Larger images have only the index in their hover readout.
MAX_HOVER_BYTES = 1 << 18

_CHANNEL_NAMES = {"c", "ch", "channel", "channels", "rgb", "rgba", "color", "colour", "band"}
_CHANNEL_NAMES |= {"in", "in_channels"}
# The mean and the standard deviation of each channel.
_NORMALIZATIONS = {
    "ImageNet": np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]),
    "CLIP": np.array([[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]]),
}


def infer_image_layout(tensor: Tensor) -> PanelLayout:
    """Return a layout with an axis of three or four channels, or without one for grayscale."""
    requested_axes = tensor.display_options.rows, tensor.display_options.columns
    long_axes = [axis for axis, length in enumerate(tensor.shape) if length > 1]
    if len(long_axes) < 3 or _get_unit_channel_axis(tensor) is not None:
        return PanelLayout.from_tensor(tensor)
    named_axes = [axis for axis in long_axes if (tensor.dims[axis] or "").lower() in _CHANNEL_NAMES]
    default_axes = [long_axes[-1], long_axes[-3]] if requested_axes == (None, None) else long_axes
    candidates = [
        axis
        for axis in named_axes or default_axes
        if axis not in requested_axes and tensor.shape[axis] in (3, 4)
    ]
    # In [N, 3, 3, 3], a kernel's channels are conventionally the second axis.
    channel = min(candidates, key=lambda axis: (tensor.shape[axis], axis), default=None)
    return PanelLayout.from_tensor(tensor, channel=channel)


def is_image_like(tensor: Tensor, extent: Extent) -> bool:
    layout = infer_image_layout(tensor)
    if tensor.dtype == bool or layout.rows is None or layout.columns is None or extent.min is None:
        return False
    short_side, long_side = sorted(tensor.shape[axis] for axis in (layout.rows, layout.columns))
    if layout.channel is None:
        has_image_shape = short_side >= MIN_IMAGE_SIDE and long_side <= 4 * short_side
        return has_image_shape and _is_grayscale_batch(layout, extent)
    if name := tensor.dims[layout.channel]:
        return name.lower() in _CHANNEL_NAMES
    is_channels_last = layout.channel > layout.columns
    is_in_range = tensor.dtype == np.uint8 or (extent.min >= 0 and extent.max <= 1)
    if long_side > (4 if is_channels_last or is_in_range else 2) * short_side:
        return False
    if tensor.shape[layout.channel] == 4 and not (is_channels_last and is_in_range):
        return False
    if max(float(extent.max), -float(extent.min)) > 255 and tensor.dtype != np.uint16:
        return False
    if short_side < MIN_IMAGE_SIDE:
        return (tensor.ndim == 4 and short_side == long_side >= 3) or tensor.dtype == np.uint8
    return is_channels_last or not _is_attention(layout)


def render_images(
    layout: PanelLayout, extent: Extent, options: TensorRenderOptions
) -> list[Element]:
    arrangement = _arrange_images(layout, extent)
    steps = arrangement.steps
    images = np.asanyarray(arrangement.take_visible_cells(layout.panels))
    images = images if layout.channel is not None else images[..., None]
    if layout.tensor.display_options.limits == "panel":
        extents = (Extent.from_values(get_unmasked_values(image)) for image in images)
        limits = np.array(
            [ColorScale.from_extent(image_extent).limits for image_extent in extents], float
        )
        black, white = limits.T.reshape(2, -1, 1, 1, 1)
        range_note = "each image is scaled to its own range"
    elif options.scale:
        black, white = map(float, options.scale.limits)
        range_note = _format_intensity_range(black, white)
    else:
        is_kernel = max(images.shape[1:3]) <= MAX_KERNEL_SIDE and layout.tensor.ndim > 3
        black, white, range_note = _infer_intensity_range(images, extent, is_kernel)
    pixels = _compute_pixels(images, steps, black, white)
    shades = (pixels[..., 1].astype(np.int16) * LEVELS // 255).astype(np.int8)
    if extent.non_finite or np.ma.is_masked(images):
        pooled_values = downsample_values(images, [*steps, images.shape[3]], extent).values[..., 0]
        pooled_shades = ColorScale.from_extent(extent).to_shades(pooled_values)
        shades = np.where(pooled_shades > BLANK, pooled_shades, shades)

    def probe(slot: int, row: int, column: int) -> str:
        block = images[(slot, *arrangement.get_block_slices(row, column))]
        is_non_finite = np.asarray(np.ma.filled(~np.isfinite(block), False).any(2))
        index = arrangement.find_tensor_index(slot, row, column, is_non_finite)
        return format_element_value(layout.tensor, index)

    notes: list[Line] = [[_format_channel_mode(layout)], [range_note], render_special_keys(shades)]
    notes += arrangement.render_axis_directions()
    if steps[1] > 1:
        notes.append([f"each pixel is the mean of {steps[1]} × {steps[2]}"])
    if layout.tensor.display_options.kind is None and options.mode == "auto":
        notes.append(['.show(kind="heatmap") draws the values'])
    hover_values = images if max(steps) == 1 and images.nbytes <= MAX_HOVER_BYTES else None
    return [
        arrangement.render_picture(PanelCells(shades, probe, hover_values, rgba_pixels=pixels)),
        *render_legend(notes),
        *arrangement.render_omitted_note(),
    ]


def _get_unit_channel_axis(tensor: Tensor) -> int | None:
    """Return the channel axis of a tensor with the shape [N, 1, H, W] or [N, H, W, 1]."""
    return next((axis for axis in (1, 3) if tensor.ndim == 4 and tensor.shape[axis] == 1), None)


def _is_grayscale_batch(layout: PanelLayout, extent: Extent) -> bool:
    tensor = layout.tensor
    if (channel := _get_unit_channel_axis(tensor)) is None or any(
        axis.labels for axis in tensor.axes[1:]
    ):
        return False
    if (name := tensor.dims[channel]) and name.lower() not in _CHANNEL_NAMES:
        return False
    if tensor.dtype == np.uint8:
        return bool(extent.max > 1)
    if tensor.dtype.kind != "f" or extent.min < 0 or extent.max > 1:
        return False
    # An attention mask has the same shape and range, but only two values.
    sample = sample_values(layout.panels)[0]
    return bool(((extent.min < sample) & (sample < extent.max)).any()) and not _is_attention(layout)


def _is_attention(layout: PanelLayout) -> bool:
    """Return whether each of the first rows sums to 1, or to 0 as a fully masked row does."""
    sums = np.ma.filled(layout.panels[0, :4], 0).sum(1, float)
    is_one = np.abs(sums - 1) < 0.01
    return bool(is_one.any() and (is_one | (sums == 0) | np.isnan(sums)).all())


def _arrange_images(layout: PanelLayout, extent: Extent) -> PanelArrangement:
    count, *sides = layout.panels.shape[:3]
    if count > 4 and max(sides) <= MAX_KERNEL_SIDE:
        return arrange_sheet(layout, extent)
    resolution = next(size for limit, size in IMAGE_RESOLUTIONS if min(count, MAX_IMAGES) <= limit)
    step = max(compute_block_shape(sides, resolution))
    return arrange_facets(layout, extent, [1, step, step], MAX_IMAGES)


def _compute_pixels(images: Array, steps: Sequence[int], black: Any, white: Any) -> Array:
    """Downsample `images`, and map the range from `black` to `white` to RGBA bytes."""
    with np.errstate(all="ignore"):
        planes = np.moveaxis(np.ma.filled(images, 0), 3, 0)
        dtype = np.float32 if images.itemsize <= 4 else np.float64
        # Arithmetic is several times as fast with the short channel axis outermost in memory.
        means = np.stack([compute_block_means(plane, steps, dtype) for plane in planes])
        levels = np.moveaxis(means, 0, 3) - black
        levels /= white - black
    # Unlike `clip`, `fmax` replaces NaN.
    np.minimum(np.fmax(levels, 0, out=levels), 1, out=levels)
    levels *= 255
    levels += 0.5
    pixels = np.full((*levels.shape[:3], 4), 255, np.uint8)
    for channel in range(max(len(planes), 3)):
        pixels[..., channel] = levels[..., channel % len(planes)]
    return pixels


def _infer_intensity_range(images: Array, extent: Extent, is_kernel: bool) -> tuple[Any, Any, str]:
    """Return the values of black and white, possibly per channel, and a note on the choice."""
    low, high = ColorScale.from_extent(extent).limits
    sample = sample_values(images)[0]
    if (magnitudes := np.abs(sample[np.isfinite(sample)], dtype=float)).size:
        bound = float(np.quantile(magnitudes, 0.999))
        if 0 < 3 * bound < max(high, -low):
            low, high = max(low, -bound), min(high, bound)
            return low, high, f"{_format_intensity_range(low, high)}; outliers are clipped"
    if is_kernel and low < 0 < high:
        high = max(high, -low)
        return -high, high, f"{_format_intensity_range(-high, high)}, so 0 is gray"
    if name := _guess_normalization(images, low, high):
        mean, std = _NORMALIZATIONS[name].astype(np.float32)
        note = f"colors assume {name} normalization (a guess from the values)"
        return -mean / std, (1 - mean) / std, note
    low, high = _get_conventional_range(images.dtype, low, high)
    return float(low), float(high), _format_intensity_range(low, high)


def _get_conventional_range(dtype: np.dtype[Any], low: float, high: float) -> Sequence[float]:
    if low >= 0 and high <= 1:
        return 0, 1
    if dtype == np.uint8 or (low >= 0 and 32 <= high <= 255):
        return 0, 255
    return (-1, 1) if -1 <= low < -0.5 and 0.5 < high <= 1 else (low, high)


def _guess_normalization(images: Array, low: float, high: float) -> str | None:
    """Return the name of the normalization that best explains the values, if any can."""
    if images.shape[3] != 3 or not -2.2 < low < 0 or high > 2.7 or (low >= -1 and high <= 1):
        return None
    planes = np.moveaxis(np.ma.filled(images, 0), 3, 0)
    limits = np.array([[f.reduce(plane, None) for plane in planes] for f in (np.fmin, np.fmax)])
    errors = {}
    for name, (mean, std) in _NORMALIZATIONS.items():
        restored_limits = (limits * std + mean)[np.isfinite(limits)]
        if restored_limits.size and (np.abs(restored_limits - 0.5) < 0.505).all():
            # Pixels were bytes, so the right constants restore each extreme to a whole level.
            levels = 255 * restored_limits
            errors[name] = min(np.abs(levels - levels.round()).mean(), 0.05)
    return min(errors, key=errors.__getitem__, default=None)


def _format_intensity_range(low: float, high: float) -> str:
    return f"black is {format_number(low, 3)} and white is {format_number(high, 3)}"


def _format_channel_mode(layout: PanelLayout) -> str:
    if layout.channel is None:
        return "drawn in grayscale"
    mode = "RGBA"[: layout.tensor.shape[layout.channel]]
    return f"{layout.get_axis(layout.channel).title} drawn as {mode}"
