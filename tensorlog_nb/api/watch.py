"""`tl.watch`: recording a PyTorch model's layers around an unchanged training loop."""

import sys
from collections.abc import Container, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from ..core.trail import OriginEvent
from ..errors import NonFiniteError, TensorLogError, UnknownNameError, UsageError, validate_integer
from ..storage.streams import expand_user_path
from .log import Log, publish_log

if TYPE_CHECKING:
    from ..core.view import View
    from ..recording.pytorch.session import WatchSession
    from ..recording.steps.recorder import RecorderOptions


def watch(
    model: Any,
    out: str | PathLike[str],
    *,
    interval: int = 1,
    on_nan: Literal["continue", "raise"] = "continue",
    resume: bool = False,
    initial_step: int = 0,
    keep: bool | str | Iterable[str] = (),
    steps: int | Container[int] | None = None,
) -> Watcher:
    """Record the PyTorch module `model` to the log `out` while a `with` block runs.

    Every `interval`-th optimizer step records statistics of each module's outputs, gradients and
    parameters. A NaN is detected and located at any step. With `on_nan="raise"` it raises
    `NonFiniteError` before the optimizer applies it.

    `resume` appends to an existing log, and steps are numbered from `initial_step`. `keep` selects
    modules, by name or glob, whose tensors are stored whole, and `steps` limits that to some steps.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.LayerNorm(2, eps=0))
    >>> with tl.watch(model, "train.log") as watcher:
    ...     model[1](torch.ones(2)).sum().backward()
    >>> watcher.log.check()[0].title
    'The first NaN comes from module 1'
    """
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        raise UsageError(
            f"model must be a PyTorch module, got {type(model).__name__}.",
            "Put several modules in a torch.nn.ModuleDict. For other frameworks, use tl.Writer.",
        )
    from ..recording.pytorch.modules import ModuleIndex
    from ..recording.steps.recorder import RecorderOptions

    if on_nan not in ("continue", "raise"):
        raise UsageError(f'on_nan must be "continue" or "raise", got {on_nan!r}.')
    steps = [steps] if isinstance(steps, int) else steps
    if not isinstance(steps, Container | None) or isinstance(steps, str):
        raise UsageError(f"steps must be integers, such as [0, 5] or range(9), got {steps!r}.")
    if isinstance(keep, bool):
        keep = ["*"] if keep else []
    patterns = [keep] if isinstance(keep, str) else list(map(str, keep))
    if steps is not None and not patterns:
        patterns = ["*"]
    names = ModuleIndex(model).get_names()
    options = RecorderOptions(
        interval=validate_integer("interval", interval, 1),
        initial_step=validate_integer("initial_step", initial_step, 0),
        raises_on_nan=on_nan == "raise",
        resume=resume,
        kept_modules={name for pattern in patterns for name in _match_names(pattern, names)},
        kept_steps=steps,
    )
    return Watcher(model, expand_user_path(out).absolute(), options)


class Watcher:
    """The result of `tl.watch`. It records while its `with` block runs, and `.log` is the log.

    >>> import torch
    >>> with tl.watch(model := torch.nn.ReLU(), "train.log") as watcher:
    ...     output = model(torch.ones(3))
    >>> len(watcher.log)
    1
    """

    def __init__(self, model: Any, path: Path, options: RecorderOptions) -> None:
        self._model, self._path, self._options = model, path, options
        self._session: WatchSession | None = None
        self._view: View | None = None

    def __enter__(self) -> Self:
        from ..recording.pytorch.modules import ModuleIndex
        from ..recording.pytorch.session import WatchSession

        if self._session:
            raise UsageError(f"The watcher for {self._path.name} is already recording.")
        modules = ModuleIndex(self._model)
        self._session = WatchSession(modules, self._path, self._options, _create_nan_error)
        self._view = None
        self._session.start()
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        session, self._session = self._session, None
        if not session:
            return
        from ..io.loading import open_view

        try:
            session.close(may_raise=exception_type is None)
        finally:
            # Opened now, so that a later run at this path is never mistaken for this one.
            with suppress(TensorLogError):
                self._view = open_view(session.path) if session.path.is_file() else None

    def __repr__(self) -> str:
        state = "recording to" if self._session else "for"
        return f"<Watcher {state} {self._path.name}: use it in a with block, then see its .log>"

    def record_metrics(self, **values: Any) -> None:
        """Add scalars, such as the learning rate, to the current observation.

        >>> import torch
        >>> with tl.watch(model := torch.nn.ReLU(), "train.log") as watcher:
        ...     output = model(torch.ones(3))
        ...     watcher.record_metrics(learning_rate=0.5)
        >>> watcher.log["learning_rate"].tolist()
        [[0.5]]
        """
        if not self._session:
            raise UsageError("record_metrics must be called inside the watcher's with block.")
        metrics = {name: _to_float(name, value) for name, value in values.items()}
        self._session.recorder.add_metrics(metrics)

    @property
    def log(self) -> Log:
        """This process's log. Inside the block, it contains the observations finished so far.

        >>> import torch
        >>> with tl.watch(model := torch.nn.ReLU(), "train.log") as watcher:
        ...     output = model(torch.tensor([-1.0, 2.0]))
        >>> watcher.log["ReLU.max"].tolist()
        [[2.0]]
        """
        from ..io.loading import open_view

        if self._session:
            self._session.flush()
            return publish_log(open_view(self._session.path))
        if self._view is None:
            raise UsageError(
                "This watcher has no log.", "Train inside `with tl.watch(model, out) as watcher:`."
            )
        return publish_log(self._view)


def _match_names(pattern: str, names: list[str]) -> list[str]:
    if matches := [name for name in names if name == pattern or fnmatchcase(name, pattern)]:
        return matches
    raise UnknownNameError.from_known_names("module", pattern, names)


def _to_float(name: str, value: Any) -> float:
    with suppress(TypeError, ValueError, RuntimeError):
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    raise UsageError(f"Metric {name!r} must be one real number, got {type(value).__name__}.")


def _create_nan_error(path: Path) -> NonFiniteError:
    """Return the error for the fault in the last observation of the log at `path`."""
    from ..io.loading import open_view

    log = Log(view := open_view(path))
    origins = (event for event in view.events if isinstance(event, OriginEvent))
    rows = {origin.row for origin in origins if origin.nan_count and not origin.is_scale_overflow}
    # A resumed log, or one whose error was caught, begins with an earlier fault.
    findings = (log[-1:] if len(rows) > 1 else log).check()
    finding = (findings.serious or findings)[0]
    return NonFiniteError(f"{finding.title}. {finding.explanation}", f"The log is {path}.")
