"""A progress bar that appears after a delay, and is erased when the work ends."""

import sys
import time
from typing import TYPE_CHECKING, Any, Self

from .threads import is_in_worker, raise_if_cancelled

if TYPE_CHECKING:
    from tqdm import tqdm

DELAY_SECONDS = 0.5


class ProgressBar:
    def __init__(self, label: str, total: int | None, *, unit: str = "") -> None:
        self._options: dict[str, Any] = {"desc": label, "total": total, "unit": unit}
        # Only byte counts are large enough to need an SI prefix.
        self._options["unit_scale"] = unit == "B"
        self._show_time = time.monotonic() + DELAY_SECONDS
        self._bar: tqdm[Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def update(self, done_count: int) -> None:
        raise_if_cancelled()
        if self._bar is not None:
            self._bar.update(done_count - self._bar.n)
        elif time.monotonic() >= self._show_time and not is_in_worker():
            from tqdm import tqdm

            # `disable=None` keeps the bar out of pipes and files.
            output_options: dict[str, Any] = (
                {"file": _NotebookLine(), "ncols": 72} if is_in_kernel() else {"disable": None}
            )
            self._bar = tqdm(initial=done_count, leave=False, **self._options, **output_options)


def get_running_shell() -> Any:
    """Return the IPython shell, or None, without importing IPython."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def is_in_kernel() -> bool:
    return hasattr(get_running_shell(), "kernel")


class _NotebookLine:
    """A file that shows its last line as cell output. tqdm's widget breaks on reopening."""

    encoding = "utf-8"

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        self._output.update({"text/plain": text.strip()}, raw=True)

    def flush(self) -> None:
        """Do nothing, since `write` is unbuffered."""
