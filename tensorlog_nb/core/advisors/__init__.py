"""The roles of a log's columns: built in for LLVM's advisors, and set by the user for others."""

from collections.abc import Container, Iterable
from copy import replace
from functools import lru_cache
from typing import NamedTuple

from ...arrays.spec import Schema
from ...errors import UnknownNameError
from ..catalog import Key
from ..metadata import Scoring
from ..view import View, cache_per_view
from .advisor import Advisor
from .eviction import EVICTION
from .inliner import INLINER
from .priority import PRIORITY

# In a mixed log the first match applies, because ignoring a mask distorts results the most.
ADVISORS: list[Advisor] = [EVICTION, INLINER, PRIORITY]
UNKNOWN = Advisor()
FEATURE_ROLES = ("action", "default", "mask")


class Roles(NamedTuple):
    """The action, default and mask columns of one view, and its scoring."""

    advisors: list[Advisor]
    action: str | None
    default: str | None
    mask: str | None
    masked: frozenset[str]
    """The features that have the shape of the mask."""
    scoring: Scoring

    @property
    def advisor(self) -> Advisor:
        return self.advisors[0] if self.advisors else UNKNOWN

    def get_mask_keys(self, keys: Iterable[Key]) -> list[str]:
        """Return the mask's name in a list, if any of `keys` is a masked feature."""
        return [self.mask] if self.mask and self.masked.intersection(keys) else []

    def describe_feature(self, name: str) -> str:
        descriptions = (advisor.feature_descriptions.get(name) for advisor in self.advisors)
        return next(filter(None, descriptions), "")

    def format_action(self, value: object) -> str:
        names = self.advisor.action_names.items()
        return next((name for action, name in names if action == value), str(value))


@cache_per_view
def get_roles(view: View) -> Roles:
    features = view.features
    stated_roles = view.metadata.roles
    advisors = _match_advisors(view.features)
    advisor = advisors[0] if advisors else UNKNOWN

    def find_role_feature(role: str) -> str | None:
        name = stated_roles.get(role, getattr(advisor, role))
        return name if name and name in features and not features[name].ragged else None

    action, default, mask = map(find_role_feature, FEATURE_ROLES)
    same_shape_names = (
        name for name, spec in features.items() if mask and spec.shape == features[mask].shape
    )
    scoring = view.scoring or Scoring()
    scoring = replace(scoring, better=stated_roles.get("better", scoring.better))
    return Roles(advisors, action, default, mask, frozenset(same_shape_names) - {mask}, scoring)


def get_advisors(view: View) -> list[Advisor]:
    """Return the advisors of `view`, including that of a capture without observations."""
    captured_names = [module.details.advisor for module in view.metadata.modules]
    return get_roles(view).advisors or [
        advisor for advisor in ADVISORS if advisor.name in captured_names
    ]


def get_advisor(name: str) -> Advisor:
    advisors_by_name = {advisor.name: advisor for advisor in ADVISORS}
    if name.lower() not in advisors_by_name:
        raise UnknownNameError.from_known_names("advisor", name, advisors_by_name)
    return advisors_by_name[name.lower()]


@lru_cache(maxsize=64)
def infer_scoring(schema: Schema) -> Scoring | None:
    """Return the scoring of a log that stores none, from the advisor that wrote it."""
    if schema.score is None:
        return None
    advisors = _match_advisors({spec.name for spec in schema.features})
    scorings = (advisor.scores.get(schema.score.name) for advisor in advisors)
    return next(filter(None, scorings), Scoring())


def _match_advisors(features: Container[str]) -> list[Advisor]:
    return [advisor for advisor in ADVISORS if all(name in features for name in advisor.signature)]
