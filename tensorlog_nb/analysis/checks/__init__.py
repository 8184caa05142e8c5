"""`log.check()`: detect faults in the data of a well-formed log."""

from collections.abc import Sized

from ...core.view import View, cache_per_view
from ..coverage import find_unread_data
from . import episodes, layer_health, loss_spikes, non_finite, origins, values
from .findings import Finding, Findings, Severity

__all__ = [
    "Finding",
    "Findings",
    "Severity",
    "check_view",
    "get_overview_warnings",
    "get_serious_findings",
]

# Every overview runs these two lists, so they must read little that it does not read anyway.
ERROR_CHECKS = [
    origins.check_compiler_faults,
    values.check_illegal_actions,
    non_finite.check_non_finite,
    episodes.check_missing_outcomes,
]
WARNING_CHECKS = [
    origins.check_recorded_warnings,
    loss_spikes.check_loss_spikes,
    layer_health.check_layers,
]
MINOR_CHECKS = [
    episodes.check_runaway_contexts,
    episodes.check_short_contexts,
    episodes.check_empty_contexts,
    values.check_duplicate_features,
    values.check_constant_features,
]


def check_view[L: Sized](view: View[L]) -> Findings[L]:
    findings = [
        Finding(Severity.ERROR, "damage", "The log is incomplete", str(problem), view[:0])
        for problem in view.problems
    ]
    findings += _run_error_checks(view) + get_overview_warnings(view)
    findings += (finding for check in MINOR_CHECKS for finding in check(view))
    findings.sort(key=lambda finding: list(Severity).index(finding.severity))
    return Findings(view, findings, [*find_unread_data(view), *origins.find_unrecorded_data(view)])


def get_serious_findings(view: View) -> list[Finding]:
    return [finding for finding in _run_error_checks(view) if finding.serious]


@cache_per_view
def get_overview_warnings(view: View) -> list[Finding]:
    return [finding for check in WARNING_CHECKS for finding in check(view)]


@cache_per_view
def _run_error_checks(view: View) -> list[Finding]:
    return [finding for check in ERROR_CHECKS for finding in check(view)]
