"""The scale and offset of each quantized feature, from a mapping or a CSV file."""

import csv
import io
import re
from collections.abc import Mapping
from copy import replace
from os import PathLike
from typing import Any

import numpy as np

from ..arrays.quantization import dequantize_array
from ..arrays.spec import FeatureInfo
from ..core.view import View
from ..errors import UnknownNameError, UsageError
from ..storage.streams import read_small_file
from ..text_formatting import truncate_text

MAX_FILE_BYTES = 64 << 20

_COLUMN_HEADERS = {
    "name": ("name", "layer", "layername", "tensor", "feature"),
    "scale": ("scale",),
    "offset": ("offset", "zeropoint"),
}


def apply_quantization(view: View, scales: Mapping[str, Any] | str | PathLike[str]) -> View:
    if isinstance(scales, str | PathLike):
        scales = read_scales(scales)
    elif not isinstance(scales, Mapping):
        raise UsageError("scales must be a mapping of names to (scale, offset), or a CSV path.")
    infos = dict(view.metadata.features)
    for name, parameters in scales.items():
        if name in view.features:
            scale, offset = _validate_scale(name, parameters, view.features[name].dtype)
            infos[name] = replace(infos.get(name) or FeatureInfo(), scale=scale, offset=offset)
    # Extra names are valid for a partial log, unless an integer feature lacks a scale.
    if unknown_names := [name for name in scales if name not in view.features]:
        integer_names = (name for name, spec in view.features.items() if spec.dtype.kind != "f")
        if len(unknown_names) == len(scales) or any(name not in scales for name in integer_names):
            raise UnknownNameError.from_known_names("feature", str(unknown_names[0]), view.features)
    modules = [
        replace(
            module,
            features={key: info for key, info in module.features.items() if key not in scales},
        )
        for module in view.metadata.modules
    ]
    divergent_features = view.metadata.divergent_features.difference(scales)
    return view.with_metadata(
        features=infos, modules=modules, divergent_features=divergent_features
    )


def read_scales(path: str | PathLike[str]) -> dict[str, tuple[float, float]]:
    """Parse a CSV file. Without a header row, the columns are name, scale and offset."""
    text = read_small_file(path, MAX_FILE_BYTES).decode(errors="replace")
    delimiter = next(
        (character for character in "\t;" if text.count(character) >= len(text.split("\n")) / 2),
        ",",
    )
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}.") from None
    start, columns = next(
        (
            (index + 1, matches)
            for index, (_, row) in enumerate(rows)
            if (matches := _find_column_indices(row))
        ),
        (0, [0, 1, 2]),
    )
    scales: dict[str, tuple[float, float]] = {}
    for line, row in rows[start:]:
        if not any(row) or _find_column_indices(row):
            continue
        try:
            name, *numbers = (row[column] for column in columns)
            scale, offset = (float(number.replace(",", ".")) for number in numbers)
        except IndexError, ValueError:
            raise UsageError(
                f"{path}, line {line}: {truncate_text(delimiter.join(row))!r} is not a name, "
                "a scale and an offset.",
                "The file is UTF-8 text with the columns name, scale and offset.",
            ) from None
        if not name:
            raise UsageError(f"{path}, line {line}: the name is empty.")
        if scales.setdefault(name, (scale, offset)) != (scale, offset):
            raise UsageError(f"{path}, line {line}: {truncate_text(name)!r} has a second scale.")
    if not scales:
        raise UsageError(f"{path} lists no scales.", "Its columns are name, scale and offset.")
    return scales


def _find_column_indices(row: list[str]) -> list[int]:
    """Return the indices of name, scale and offset if `row` is a header, or else []."""
    headers = [re.sub("[^a-z]", "", cell.lower()) for cell in row]
    matches = [
        [index for index, header in enumerate(headers) if header in aliases]
        for aliases in _COLUMN_HEADERS.values()
    ]
    return [indices[0] for indices in matches] if all(matches) else []


def _validate_scale(name: str, parameters: Any, dtype: np.dtype[Any]) -> tuple[float | None, int]:
    try:
        scale, offset = (np.asarray(number, np.float64).item() for number in parameters)
        # Arm NN gives a float layer a scale of 0 or 1.
        if dtype.kind == "f" and scale in (0, 1) and not offset:
            return None, 0
        dequantize_array(np.zeros(0, dtype), scale, offset, None)
    except UsageError as error:
        raise UsageError(f"{truncate_text(name)!r}: {error.message}") from None
    except TypeError, ValueError:
        raise UsageError(
            f"{truncate_text(name)!r} must map to a pair of one scale and one offset.",
            "For a scale per channel, use tensor.dequantize(scales, axis=…).",
        ) from None
    return scale, int(offset)
