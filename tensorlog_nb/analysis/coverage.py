"""The data that a verdict does not cover."""

from collections.abc import Iterator, Sequence

from ..core.skipped import SkippedData
from ..core.view import View


class Verdict:
    """Base class of results that pass or fail. One that skipped data is never a clean pass."""

    @property
    def skipped(self) -> Sequence[SkippedData]:
        """The data that this result does not cover."""
        raise NotImplementedError


def find_unread_data(*views: View) -> list[SkippedData]:
    """Return the data that loading left out of `views`, without duplicates."""
    return list(dict.fromkeys(entry for view in views for entry in _iter_unread_data(view)))


def _iter_unread_data(view: View) -> Iterator[SkippedData]:
    for problem in view.problems:
        yield SkippedData("file", problem.path, str(problem))
    yield from view.unloaded_data
