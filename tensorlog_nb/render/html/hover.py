"""The hover readout of heat maps: per-cell data in an attribute, and the script that reads it.

The script is an inline event handler, so it needs no kernel and no element ids. An untrusted
notebook strips it and shows the same static picture.
"""

import base64
import json
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from ...arrays.spec import Array
from ..elements import HeatMap
from ..number_formatting import compute_precision
from .markup import Markup, join_markup

# With more cells than this in all panels, floats are rounded to keep the notebook small.
MAX_EXACT_CELLS = 1 << 15
MIN_DIGITS = 3


@cache
def load_hover_handler() -> Markup:
    """Return `hover.js` as the single-line value of an `onpointermove` attribute."""
    source = Path(__file__).with_name("hover.js").read_text(encoding="utf-8")
    lines = (line.strip() for line in source.splitlines())
    return join_markup(" ".join(line for line in lines if line and not line.startswith("//")))


def encode_hover_data(heat_map: HeatMap) -> str:
    """Return base64 of a zlib stream: a line of JSON, the values by byte plane, and any mask."""
    if heat_map.get_hover_data is None:
        return ""
    data = heat_map.get_hover_data()
    header: dict[str, Any] = {
        "shape": heat_map.shades.shape,
        "templates": data.templates,
        "rowFields": data.row_fields,
        "columnFields": data.column_fields,
        "isPooled": data.is_pooled,
    }
    body = b""
    if data.values is not None:
        values = np.ascontiguousarray(data.values, data.values.dtype.newbyteorder("<"))
        cell_count = heat_map.panel_count * heat_map.shades.size
        if values.dtype.kind == "f" and cell_count > MAX_EXACT_CELLS:
            values, header["digits"] = _round_mantissas(values)
        header |= {"dtype": values.dtype.name, "channels": math.prod(values.shape[2:])}
        # Bytes of equal significance are similar, so they compress better next to each other.
        body = values.reshape(-1, 1).view(np.uint8).T.tobytes()
        if np.ma.is_masked(data.values):
            body += np.ma.getmaskarray(data.values).tobytes()
    stream = json.dumps(header, separators=(",", ":")).encode() + b"\n" + body
    return Markup(base64.b64encode(isal_zlib.compress(stream, 1)).decode())


def _round_mantissas(values: Array) -> tuple[Array, int]:
    """Zero the bits that the displayed digits do not need. Return the values and those digits."""
    info, magnitudes = np.finfo(values.dtype), np.abs(values)
    finite = values[magnitudes <= info.max]
    digits = compute_precision(finite.min(), finite.max(), MIN_DIGITS) if finite.size else 1
    dropped_bit_count = max(0, info.nmant - math.ceil(digits * math.log2(10)) - 1)
    bits = values.view(f"<u{values.itemsize}") + (1 << dropped_bit_count >> 1)
    rounded_values = (bits >> dropped_bit_count << dropped_bit_count).view(values.dtype)
    # Rounding could turn a subnormal number into 0, and the largest ones into inf.
    can_round = (info.smallest_normal <= magnitudes) & (magnitudes < info.max / 2)
    return np.where(can_round, rounded_values, values), digits
