"""LLVM's growth limit: once a module's IR has doubled, the inliner rejects calls without asking."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ...demangling import demangle_symbol
from ...text_formatting import format_count, format_list
from ..metadata import GrowthLimitRecord, Module
from ..trail import Location
from ..view import View

REMARK = "ForceStop"
MAX_SITES = 2000
_EXPLANATION = (
    "The limit is normally twice the initial size of the IR. A deployed model runs under it, but "
    "plain clang does not."
)


class GrowthLimitStop(NamedTuple):
    module: str
    after: int
    """The number of decisions before the limit was reached."""
    rejected_count: int
    sites: dict[Location, int]
    """The number of rejected calls at each location, in order. Its function is the caller."""

    @property
    def text(self) -> str:
        first_site = next(iter(self.sites), Location("", 0))
        location = f" in {demangle_symbol(first_site.function)}" if first_site.function else ""
        location += f" at {first_site}" if first_site.line else ""
        return (
            f"After {format_count(self.after, 'decision')} the module had grown too much, so LLVM "
            f"rejected {format_count(self.rejected_count, 'call')} without asking the policy"
            + (f", beginning{location}." if location else ".")
        )


def make_limit_record(
    decision_count: int, rejected: Iterable[Location]
) -> GrowthLimitRecord | None:
    """Return the record of the `rejected` calls, or None if there are none."""
    if not (counts := Counter(rejected)):
        return None
    sites = tuple((*site, count) for site, count in counts.items())[:MAX_SITES]
    return GrowthLimitRecord(decision_count, counts.total(), sites)


def get_module_stop(module: Module) -> GrowthLimitStop | None:
    if not (record := module.details.growth_limit):
        return None
    sites = {Location(path, line, caller): count for path, line, caller, count in record.sites}
    return GrowthLimitStop(module.name, record.decision_count, record.refused_count, sites)


def list_stops(view: View) -> list[GrowthLimitStop]:
    """Return the stops of the modules that `view` selects."""
    modules = view.metadata.modules
    if not any(module.details.growth_limit for module in modules):
        return []
    return list(
        filter(None, (get_module_stop(modules[number]) for number in view.files.numbers.tolist()))
    )


def format_stop_warnings(view: View) -> dict[str, str]:
    """Return one warning by its title, or an empty dict if the limit was not reached."""
    stops, title = list_stops(view), "LLVM's growth limit stopped the inliner"
    if len(stops) == 1:
        location = f" in {stops[0].module}" if len(view.metadata.modules) > 1 else ""
        return {title + location: f"{stops[0].text} {_EXPLANATION}"}
    if not stops:
        return {}
    stops.sort(key=lambda stop: -stop.rejected_count)
    rejected_calls = format_count(sum(stop.rejected_count for stop in stops), "call")
    module_counts = format_list(
        [f"{stop.module} ({stop.rejected_count:,})" for stop in stops], limit=5
    )
    return {
        f"{title} in {len(stops):,} modules": "Once they had grown too much, LLVM rejected "
        f"{rejected_calls} without asking the policy: {module_counts}. {_EXPLANATION}"
    }
