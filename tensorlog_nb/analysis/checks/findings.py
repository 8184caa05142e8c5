"""The results of `log.check()`."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

from ...arrays.result import Displayable, ListResult
from ...core.skipped import SkippedData
from ...core.view import View
from ..coverage import Verdict


class Severity(StrEnum):
    """The importance of a finding: "error", "warning" or "info".

    >>> tl.load(tl.sample()).check()[0].severity == "error"
    True
    """

    ERROR = "error"
    """Serious: training on this log, or a conclusion from it, would be wrong."""
    WARNING = "warning"
    INFO = "info"


@dataclass(frozen=True, repr=False, eq=False)
class Finding[L: Sized = Any](Displayable):
    """One result of `log.check()`.

    It has a `severity`, a `kind` such as "nan", a `title` and an readable `explanation`, and
    the names of the `features` that it concerns.

    >>> finding = tl.load(tl.sample()).check()[0]
    >>> finding.title, finding.features
    ('87 NaNs in use_def_density', ['use_def_density'])
    """

    severity: Severity
    kind: str
    title: str
    explanation: str
    selection: View[L] | Callable[[], View[L]]
    """The affected observations, or a function if selecting them takes another pass."""
    features: Sequence[str] = ()

    @property
    def serious(self) -> bool:
        """Whether its severity is "error".

        >>> tl.load(tl.sample()).check()[0].serious
        True
        """
        return self.severity is Severity.ERROR

    @cached_property
    def observations(self) -> L:
        """The observations that it concerns, as a log.

        >>> tl.load(tl.sample()).check()[0].observations[0].row
        12
        """
        return (self.selection() if callable(self.selection) else self.selection).to_log()


@dataclass(frozen=True, repr=False, eq=False)
class Findings[L: Sized = Any](ListResult[Finding[L]], Verdict):
    """The result of `log.check()`: a sequence of `Finding`, most severe first.

    >>> [finding.kind for finding in tl.load(tl.sample()).check()][:2]
    ['nan', 'empty']
    """

    log: View[L]
    entries: list[Finding[L]]
    _skipped: list[SkippedData]

    @property
    def skipped(self) -> list[SkippedData]:
        """The data that the checks could not examine.

        >>> tl.load(tl.sample()).check().skipped
        []
        """
        return self._skipped

    @property
    def serious(self) -> list[Finding[L]]:
        """The findings whose severity is "error". The overview shows them too.

        >>> tl.load(tl.sample("inline")).check().serious
        []
        """
        return [finding for finding in self.entries if finding.serious]

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each finding, with the number of its `observations`.

        >>> tl.load(tl.sample()).check().to_records()[0]["severity"]
        'error'
        """
        return [
            {"kind": finding.kind, "severity": finding.severity.value, "title": finding.title}
            | {"explanation": finding.explanation, "features": list(finding.features)}
            | {"observations": len(finding.observations)}
            for finding in self.entries
        ]
