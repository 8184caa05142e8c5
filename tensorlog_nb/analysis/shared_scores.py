"""Scores that several contexts share: that of a link, and one cost for a whole output."""

import numpy as np

from ..arrays.spec import Array
from ..core.metadata import LinkRecord
from ..core.view import View, cache_per_view
from .episodes import compute_context_scores


def get_whole_link(view: View) -> LinkRecord | None:
    """Return the link of a capture with `link=`, if `view` is exactly all of that capture."""
    modules = view.modules
    link = modules[0].details.link if modules else None
    if not link or len(modules) != link.module_count:
        return None
    contexts, all_contexts = view.contexts, view.select_all().contexts
    is_complete = (
        all(module.details.link == link for module in modules)
        and (contexts.lengths == contexts.full_lengths).all()
        and len(contexts) == np.isin(all_contexts.file_numbers, view.files.numbers).sum()
    )
    return link if is_complete else None


@cache_per_view
def find_shared_score_files(view: View) -> frozenset[int]:
    """Return the numbers of the captured modules that have several contexts but a single cost.

    That cost is stored in the last context, and the others have 0.
    """
    candidates = {
        number
        for number, module in enumerate(view.metadata.modules)
        if module.details.advisor == "inline" or module.details.score_name.endswith("()")
    }
    if not candidates or len(view.metadata.context_names) == len(view.metadata.modules):
        return frozenset()
    costs_by_file: dict[int, list[float | None]] = {number: [] for number in candidates}
    for context, number in enumerate(view.select_all().contexts.file_numbers.tolist()):
        if number in candidates:
            costs_by_file[number].append(view.metadata.results.get(context))
    return frozenset(
        number for number, costs in costs_by_file.items() if set(costs[:-1]) == {0} and costs[-1]
    )


def compute_shared_costs(view: View) -> Array:
    """Return each context's cost, or its module's where they share one. Unknown ones are masked."""
    scores = compute_context_scores(view)
    costs: Array = np.ma.masked_all(len(view.contexts)) if scores is None else scores.copy()
    for number in find_shared_score_files(view):
        all_file_numbers = view.select_all().contexts.file_numbers
        is_last = view.contexts.numbers == np.flatnonzero(all_file_numbers == number)[-1]
        cost = costs[is_last][0] if is_last.any() else np.ma.masked
        costs[view.contexts.file_numbers == number] = cost
    return costs
