"""The observation for which a compiler is waiting for an action."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import numpy as np

from ...arrays.spec import Array
from ...core.observation import Observation
from ...core.view import View
from ...formats.llvm.sequential import read_steps
from ...formats.llvm.syntax import LogHeader
from ...formats.llvm.writer import encode_event, encode_header, encode_observation
from ...io.loading import open_view


class PendingObservation(Observation):
    """An observation that builds its view lazily, since that costs more than a decision."""

    position = _entry = 0

    def __init__(self, header: LogHeader, module: str, context: str, id: int, record: bytes):
        self.header, self.record = header, record
        self.module, self.context, self.id = module, context, id

    @property
    def specs(self) -> Any:
        return self.header.specs

    def array(self, name: str) -> Array:
        spec = self.header.specs.get(name) or self.features[name]
        offset = self.header.record_dtype.fields[name][1]  # type: ignore[index]
        return np.ndarray(spec.shape, spec.dtype, self.record, offset)

    def _view(self) -> View:
        header = encode_header(replace(self.header, score=None))
        events = encode_event(context=self.context) + encode_observation(self.id, self.record)
        return open_view(io.BytesIO(header + events))


def iter_logged_decisions(
    file: IO[bytes], module: str, feature_count: int
) -> Iterator[tuple[PendingObservation, np.void]]:
    """Yield each observation's first `feature_count` features, and a record of the others."""
    header = None
    for step in read_steps(file, module, None):
        if step.header is not header:
            header = step.header
            inputs = LogHeader(header.features[:feature_count])
            outputs = LogHeader(header.features[feature_count:])
        size = inputs.record_bytes
        yield (
            PendingObservation(inputs, module, step.context or "", step.id, step.record[:size]),
            np.frombuffer(step.record[size:], outputs.record_dtype)[0],
        )
