"""`tl.Writer`: logging Python arrays in LLVM's format."""

import sys
import threading
import time
import weakref
from collections.abc import Mapping
from os import PathLike
from typing import Any, Self

import numpy as np

from ..arrays.adapters import get_axis_names, to_numpy
from ..arrays.spec import MAX_NDIM, Array, FeatureInfo, TensorSpec
from ..arrays.summary import is_real
from ..arrays.trees import flatten_tree, is_tree
from ..core.metadata import ModuleDetails
from ..core.trail import ObservationEvent, Recorder
from ..errors import UsageError
from ..formats.llvm.syntax import LogHeader

# The dtypes that LLVM's format lacks, and those that represent them exactly.
STORAGE_DTYPES = {"bool": "uint8", "float16": "float32"}
_DEFAULT_INFO = FeatureInfo()
_DEFAULT_SCORE_SPEC = TensorSpec("reward", 0, (1,), np.dtype(np.float64))


class Writer:
    """Logs NumPy, PyTorch or JAX arrays to `path`, one observation at a time.

    An existing log at `path` is replaced, and any other file raises `WriteError`. With `trail`, the
    Python stack and the time of each observation are written to `PATH.trail`. A suffix such as .gz
    compresses the log when the writer is closed.

    >>> with tl.Writer("train.log") as writer:
    ...     writer.observe({"loss": 0, "layer": {"bias": np.ones(3), "grad": None}})
    ...     writer.observe({"loss": 0.001, "layer": {"bias": np.ones(4), "grad": np.ones(4)}})
    >>> list(tl.load("train.log").features)
    ['loss', 'layer.bias', 'layer.grad']
    """

    def __init__(self, path: str | PathLike[str], *, trail: bool = True) -> None:
        from .appending import LogAppender
        from .stacks import StackCache

        self._stacks = StackCache() if trail else None
        self._appender = LogAppender(
            path, ModuleDetails(recorder=Recorder.WRITER.value), self._stacks
        )
        self._lock = threading.RLock()
        weakref.finalize(self, self._appender.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def context(self, name: str) -> None:
        """Begin a context called `name`, such as an epoch or an episode.

        >>> with tl.Writer("train.log") as writer:
        ...     writer.context("epoch 0")
        >>> tl.load("train.log").contexts.names
        ['epoch 0']
        """
        with self._lock:
            self._appender.begin_context(str(name))

    def observe(self, tensors: Any, score: Any = None) -> None:
        """Append an observation atomically, with an optional `score`.

        `tensors` is a dict of arrays and numbers, which may be nested in tuples, lists, dataclasses
        and modules. None is omitted. Names, shapes and dtypes may change at any step.

        >>> with tl.Writer("train.log") as writer:
        ...     writer.observe({"weights": np.eye(2)}, score=0.5)
        >>> tl.load("train.log").scores.tolist()
        [0.5]
        """
        leaves, events = _flatten_observation(tensors), []
        with self._lock:
            state = self._appender.state
            if self._stacks:
                stack = self._stacks.get_stack(sys._getframe(1))
                events = [ObservationEvent(0, state.context or "", stack, round(time.time(), 6))]
            header = state.header or LogHeader(())
            arrays, infos = to_stored_arrays(leaves, header.specs, state.feature_infos)
            score_array = None if score is None else _to_score_array(score, header.score)
            header = _update_header(arrays, score_array, header)
            buffers = [arrays[spec.name] for spec in header.features]
            score_bytes = None if score_array is None else score_array.tobytes()
            self._appender.append(header, infos, buffers, score_bytes, events)

    def close(self) -> None:
        """Finish the log. The end of a `with` block does this.

        >>> writer = tl.Writer("train.log.gz")
        >>> writer.close()
        """
        with self._lock:
            self._appender.close()


def to_stored_arrays(
    leaves: Mapping[str, Any], specs: Mapping[str, TensorSpec], infos: Mapping[str, FeatureInfo]
) -> tuple[dict[str, Array], dict[str, FeatureInfo]]:
    """Return the arrays to write after those of `specs`, and the changed entries of `infos`."""
    arrays, new_infos = {}, {}
    for name, value in leaves.items():
        spec = specs.get(name)
        arrays[name], info = _to_stored_array(value, name, spec)
        known_info = infos.get(name, _DEFAULT_INFO if spec else None)
        if info is not known_info and (merged_info := _merge_infos(known_info, info)) != (
            known_info or _DEFAULT_INFO
        ):
            new_infos[name] = merged_info
    return arrays, new_infos


def make_spec(name: str, array: Array) -> TensorSpec:
    return TensorSpec(name, 0, array.shape, array.dtype)


def _flatten_observation(tensors: Any) -> Mapping[str, Any]:
    is_flat = type(tensors) is dict and set(map(type, tensors.values())) <= {np.ndarray, int, float}
    if is_flat and set(map(type, tensors)) == {str}:
        return dict(tensors)
    if not is_tree(tensors):
        raise UsageError(
            f"tensors must be a dict of named tensors, got {type(tensors).__name__}.",
            'Name the tensor, as in observe({"x": x}).',
        )
    return flatten_tree(tensors)


def _update_header(
    arrays: Mapping[str, Array], score: Array | None, previous: LogHeader
) -> LogHeader:
    """Return `previous` if it describes the arrays, so that a uniform log has one header."""
    has_same_features = len(arrays) == len(previous.features) and all(
        (spec := previous.specs.get(name))
        and (spec.shape, spec.dtype) == (array.shape, array.dtype)
        for name, array in arrays.items()
    )
    score_spec = previous.score if score is None else make_spec("reward", score)
    if has_same_features and score_spec == previous.score:
        return previous
    features = (
        previous.features
        if has_same_features
        else tuple(map(make_spec, arrays, arrays.values(), strict=False))
    )
    return LogHeader(features, score_spec)


def _to_score_array(score: Any, spec: TensorSpec | None) -> Array:
    """Convert `score`. A first score of Python numbers becomes float64, if that is exact."""
    is_first = spec is None and isinstance(score, int | float | list | tuple)
    array = _to_stored_array(score, "score", _DEFAULT_SCORE_SPEC if is_first else spec)[0]
    if spec and array.shape != spec.shape:
        raise UsageError(f"score must keep the shape {spec.shape}, got {array.shape}.")
    return array


def _to_stored_array(value: Any, name: str, spec: TensorSpec | None) -> tuple[Array, FeatureInfo]:
    """Convert `value`, to the dtype of `spec` if that represents it exactly."""
    is_plain = type(value) in (np.ndarray, int, float)
    if spec and is_plain and (array := np.ascontiguousarray(value)).dtype == spec.dtype:
        return array, _DEFAULT_INFO
    array, original_type = to_numpy(value)
    if not is_real(array.dtype) or np.ma.is_masked(value) or array.ndim > MAX_NDIM:
        raise UsageError(
            f"Tensor {name!r} must contain unmasked real numbers of at most 64 bits, in at most "
            f"{MAX_NDIM} axes, got dtype {array.dtype} and {array.ndim} axes."
        )
    if storage_dtype := STORAGE_DTYPES.get(array.dtype.name):
        array, original_type = array.astype(storage_dtype), array.dtype.name
    array, axes = np.ascontiguousarray(array), get_axis_names(value)
    if spec and array.dtype != spec.dtype:
        with np.errstate(over="ignore", invalid="ignore"):
            cast = array.astype(spec.dtype)
            is_equal = (cast == array) & (cast.astype(array.dtype) == array)
        if (is_equal | (np.isnan(cast) & np.isnan(array))).all():
            array = cast
    return array, FeatureInfo(original_type, axes) if original_type or axes else _DEFAULT_INFO


def _merge_infos(known_info: FeatureInfo | None, info: FeatureInfo) -> FeatureInfo:
    """Merge infos: keep the first axis names, and an original type only if both have it."""
    if known_info is None:
        return info
    original_type = (
        known_info.original_type if known_info.original_type == info.original_type else ""
    )
    return FeatureInfo(original_type, known_info.axes or info.axes)
