"""The name, dtype, shape and meaning of each tensor of an observation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

type Array = NDArray[Any]

VARIABLE_LENGTH = -1
MAX_NDIM = 31
MIN_INTERNED_FEATURE_COUNT = 256


@dataclass(frozen=True)
class TensorSpec:
    """A tensor's name, dtype and shape. An axis whose length varies along the log has length -1.

    >>> spec = tl.load(tl.sample()).features["liverange_size"]
    >>> spec.dtype, spec.shape, spec.nbytes
    (dtype('float32'), (1, 33), 132)
    """

    name: str
    port: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_text: bool = field(default=False, repr=False)
    """Whether the format declares these bytes to be strings."""

    @property
    def ragged(self) -> bool:
        """Whether the shape varies between observations."""
        return VARIABLE_LENGTH in self.shape

    @property
    def size(self) -> int:
        """The element count per observation, with each variable-length axis counted as 1."""
        return abs(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        """The byte count of `size` elements."""
        return self.size * self.dtype.itemsize


class FeatureInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """The attributes of a feature other than its stored dtype and shape.

    >>> tl.FeatureInfo(original_type="bfloat16", axes=("batch", "token")).axes
    ('batch', 'token')
    """

    original_type: str = msgspec.field(name="original_type", default="")
    axes: tuple[str | None, ...] = msgspec.field(name="axes", default=())
    """The axis names."""
    scale: float | None = msgspec.field(name="scale", default=None)
    offset: int = msgspec.field(name="offset", default=0)
    """With a `scale`, a stored integer represents `(stored - offset) * scale`."""


@dataclass(frozen=True)
class Schema:
    """The tensors of a run of consecutive observations."""

    features: tuple[TensorSpec, ...]
    score: TensorSpec | None = None
    gaps: frozenset[int] = field(default=frozenset(), kw_only=True)
    """The indices of the features that are missing from some observations."""

    def __post_init__(self) -> None:
        # Equal schemas are compared once per block, which is fast only for identical specs.
        if len(self.features) >= MIN_INTERNED_FEATURE_COUNT:
            object.__setattr__(self, "features", _intern_features(self.features))

    def __hash__(self) -> int:
        return self._digest

    @cached_property
    def _digest(self) -> int:
        # Unlike a cached str hash, this stays valid after pickling to another process.
        return xxh3_64_intdigest(
            ascii([(s.name, s.port, s.shape, s.dtype.char) for s in self.features]).encode()
        )


@lru_cache(maxsize=16)
def _intern_features(features: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
    return features


def promote_specs(specs: Sequence[TensorSpec]) -> TensorSpec:
    """Return one spec whose dtype and shape cover all `specs`.

    Mixed dtype kinds can round 64-bit integers, so the index merges them only if they are exact.
    """
    shapes = {spec.shape for spec in specs}
    shape: tuple[int, ...] = (VARIABLE_LENGTH,)
    if len(set(map(len, shapes))) == 1:
        axes = map(set, zip(*shapes, strict=True))
        shape = tuple(lengths.pop() if len(lengths) == 1 else VARIABLE_LENGTH for lengths in axes)
    dtypes = {spec.dtype for spec in specs}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(source.kind != "f" for source in dtypes):
        dtype = np.dtype(np.int64)
    return replace(specs[0], shape=shape, dtype=dtype)


def get_numeric_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype that NumPy or ml_dtypes calls `name`. Raise TypeError if neither has one."""
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    scalar_type = getattr(ml_dtypes, name, None)
    if not (isinstance(scalar_type, type) and issubclass(scalar_type, np.generic)):
        raise TypeError(f"unsupported dtype {name!r}")
    return np.dtype(scalar_type)
