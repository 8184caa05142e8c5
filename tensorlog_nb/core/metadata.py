"""The metadata of a log: its modules, scoring, roles and feature attributes.

The structs are also stored in files. Each field therefore has an explicit serialized name, which
must never change.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ..arrays.result import Displayable
from ..arrays.spec import FeatureInfo

MIXED_MEASURE = "mixed score"
LINKED_SIZE = "linked size"

type Int64 = Annotated[int, Meta(ge=1 - 2**63, le=2**63 - 1)]
type RoleValue = str | tuple[str, ...] | None
type PartLink = Literal["start", "module", "context"]


class StoredRecord(Struct, frozen=True, omit_defaults=True):
    """Base of the immutable records that files store. Derive a copy with `copy.replace`."""


class Scoring(StoredRecord, frozen=True):
    """What a log's score measures, how it is aggregated, and which direction is better.

    >>> tl.load(tl.sample()).metadata.scoring.better
    'lower'
    """

    measure: str = field(name="measure", default="score")
    """Scores of different measures are never added or compared."""
    better: Literal["lower", "higher"] | None = field(name="better", default=None)
    final: bool = field(name="final", default=False)
    """Whether a context's result is its last score. Otherwise it is the sum of its scores."""
    marker: Int64 | None = field(name="marker", default=None)
    """A sentinel value that means "no score"."""

    @property
    def direction(self) -> str:
        """A phrase such as "lower is better", or "" if `better` is None."""
        return f"{self.better} is better" if self.better else ""


class AdvisedOutput(StoredRecord, frozen=True):
    """The output of the compile that used the advisor, if plain clang's output differs."""

    digest: str = field(name="object")
    cost: int | float | Mapping[str, int | float] | None = field(name="cost")
    """The total cost, or the cost by function name."""


class GrowthLimitRecord(StoredRecord, frozen=True):
    """The calls that the inliner rejected after the module reached LLVM's growth limit."""

    decision_count: int = field(name="after")
    refused_count: int = field(name="refused")
    sites: tuple[tuple[str, int, str, int], ...] = field(name="sites")
    """The path, line, caller and call count of each call site."""


class LinkRecord(StoredRecord, frozen=True):
    """The link of a project's captured objects. Every module of the capture has the same record."""

    command: tuple[str, ...] = field(name="command")
    working_directory: str = field(name="folder")
    measure: str = field(name="measure")
    cost: int | float = field(name="cost")
    module_count: int = field(name="modules")
    objects_digest: str = field(name="objects")


class ModuleDetails(StoredRecord, frozen=True):
    """What the producer of a module recorded in addition to the fields of `Module`."""

    recorder: str = field(name="recorder", default="")
    """The `Recorder` value of a log that a Python program wrote."""
    interval: int = field(name="interval", default=1)
    rank: int = field(name="rank", default=0)
    world_size: int = field(name="world_size", default=1)
    parameters: tuple[str, ...] = field(name="parameters", default=())
    buffers: tuple[str, ...] = field(name="buffers", default=())
    """These five describe a `tl.watch` run and the names in its model's state."""

    advisor: str = field(name="advisor", default="")
    """The advisor's name. It is empty unless the module was captured."""
    with_default: bool = field(name="with_default", default=True)
    is_growth_limited: bool = field(name="limited", default=True)
    score_name: str = field(name="score", default="")
    output_digest: str = field(name="object", default="")
    advised_output: AdvisedOutput | None = field(name="advised", default=None)
    growth_limit: GrowthLimitRecord | None = field(name="growth_limit", default=None)
    policy_outputs: tuple[str, ...] = field(name="outputs", default=())
    """The features that the policy returned, and that the compiler did not send."""
    link: LinkRecord | None = field(name="link", default=None)
    overrides: tuple[int, ...] = field(name="overrides", default=())
    """The positions of the decisions that `what_if` changed."""

    functions_digest: str | None = field(name="functions", default=None)
    """In a saved selection, the digest of all context names of the complete module."""
    part_link: PartLink | None = field(name="part", default=None)
    """In a partitioned table, what this module continues from the previous part."""
    table_row_count: int | None = field(name="table_length", default=None)
    """In a partitioned table, the number of observations in all parts."""


class Module(StoredRecord, frozen=True):
    """One run of a compiler or a program. A log has one module for each file.

    A field is empty or None if the log does not record it.

    >>> [module.whole for module in tl.load(tl.sample()).metadata.modules]
    [None]
    """

    name: str = field(name="name", default="")
    """The key that aligns it with the same module of another run."""
    scoring: Scoring | None = field(name="scoring", default=None)
    command: tuple[str, ...] = field(name="command", default=())
    working_directory: str = field(name="folder", default="")
    compiler: str = field(name="compiler", default="")
    policy: str = field(name="policy", default="")
    whole: bool | None = field(name="whole", default=None)
    """Whether the run completed and was logged completely."""
    details: ModuleDetails = field(name="details", default=ModuleDetails())
    roles: dict[str, RoleValue] = field(name="roles", default={})
    """Its own value of each role in which the files of the log differ."""
    features: dict[str, FeatureInfo] = field(name="features", default={})
    """Its own attributes of each feature in which the files of the log differ."""


@dataclasses.dataclass(frozen=True, repr=False)
class Metadata(Displayable):
    """The metadata of a log, as returned by `log.metadata`. It is saved with the log.

    `command`, `compiler` and `policy` are None unless all `modules` have the same value.

    >>> metadata = tl.load(tl.sample()).metadata
    >>> metadata.roles["action"], metadata.scoring.measure
    ('index_to_evict', 'final cost')
    """

    modules: Sequence[Module] = ()
    context_names: Sequence[str] = ()
    roles: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The names of the `action`, `default` and `mask` features."""
    results: Mapping[int, float | None] = dataclasses.field(default_factory=dict)
    """Final costs that no observation contains, by context index. None means unknown."""
    features: Mapping[str, FeatureInfo] = dataclasses.field(default_factory=dict)
    warnings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Warnings that do not indicate corruption, by title."""
    steps: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """In a saved selection, each context's length in the complete log, by context index."""
    repeats: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """In a saved selection, how many earlier contexts of the module had the same name."""
    median_steps: int | None = None
    """In a saved selection, the median context length of the complete log."""
    divergent_roles: frozenset[str] = frozenset()
    """The roles that have a value per module."""
    divergent_features: frozenset[str] = frozenset()
    """The features that have attributes per module."""

    @cached_property
    def scoring(self) -> Scoring | None:
        """The scoring of all modules, or None for a log without a score."""
        return get_common_scoring(self.modules)

    @property
    def command(self) -> tuple[str, ...] | None:
        """The arguments of the command that produced the log."""
        return _get_common_value(module.command for module in self.modules) or None

    @property
    def compiler(self) -> str | None:
        """The compiler's name and version."""
        return _get_common_value(module.compiler for module in self.modules) or None

    @property
    def policy(self) -> str | None:
        """The name of the policy that made the decisions."""
        return _get_common_value(module.policy for module in self.modules) or None

    @property
    def whole(self) -> bool | None:
        """Whether every run completed, or None if that is not recorded."""
        states = {module.whole for module in self.modules}
        return False if False in states else _get_common_value(states)


def get_common_scoring(modules: Iterable[Module]) -> Scoring | None:
    """Return the scoring of `modules`; if they differ, `MIXED_MEASURE` without a direction."""
    scorings = list(filter(None, dict.fromkeys(module.scoring for module in modules)))
    if len({(scoring.measure, scoring.better, scoring.final) for scoring in scorings}) > 1:
        return Scoring(MIXED_MEASURE, final=all(scoring.final for scoring in scorings))
    return scorings[0] if scorings else None


def _get_common_value[Value](values: Iterable[Value]) -> Value | None:
    distinct_values = set(values)
    return distinct_values.pop() if len(distinct_values) == 1 else None
