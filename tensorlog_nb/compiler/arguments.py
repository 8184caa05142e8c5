"""The types of the arguments of a capture."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ..core.observation import Observation
from ..core.view import LogHandle

type CompilerCommand = str | PathLike[str] | Sequence[str | PathLike[str]]
type PolicyArgument = str | PathLike[str] | Callable[[Observation], Any] | LogHandle | None
type ScoreArgument = str | Callable[[Path], float | Mapping[str, float]] | None
type OutputPath = str | PathLike[str] | None
