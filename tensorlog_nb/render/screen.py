"""Output limits: the text width and the number of rows in a list.

A notebook shows only the head of a long list. A saved report has no kernel to ask for the rest, so
it contains the whole list, collapsed.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ..runtime.progress import is_in_kernel

DEFAULT_COLUMNS = 80
# The longest table that a web browser still opens in reasonable time.
MAX_REPORT_ROWS = 100_000

_in_report = ContextVar("in_report", default=False)


@dataclass
class Screen:
    configured_columns: int | None = None
    measured_columns: int | None = None

    @property
    def columns(self) -> int:
        # A kernel's terminal belongs to the server, so its width is unrelated to the page's.
        terminal_columns = 0 if is_in_kernel() else shutil.get_terminal_size((0, 0)).columns
        return (
            self.configured_columns or self.measured_columns or terminal_columns or DEFAULT_COLUMNS
        )

    def reset(self) -> None:
        self.configured_columns = self.measured_columns = None


screen = Screen()


def is_rendering_report() -> bool:
    return _in_report.get()


def get_row_limit(notebook_limit: int) -> int:
    """Return the maximum number of rows to show of a list."""
    return MAX_REPORT_ROWS if is_rendering_report() else notebook_limit


@contextmanager
def use_report_mode() -> Iterator[None]:
    token = _in_report.set(True)
    try:
        yield
    finally:
        _in_report.reset(token)
