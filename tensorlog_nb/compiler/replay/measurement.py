"""Measuring many variants of a log's compiles in parallel, through the on-disk cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ...core.view import View
from ...runtime.jobs import count_job_slots, run_jobs
from ..cache import CompileCache, compute_digest, compute_inputs_digest
from ..process.linker import Linker
from ..process.policies import Policy
from ..process.replay_policy import ReplayBranch
from .batching import choose_batch_size, open_verified_batch, should_batch
from .outcome_cache import DecisionRecorder, load_entry, store_entry
from .recompilation import CompileOutcome, Recompiler, make_invocation
from .relinking import restore_linker

# The bitcode and the decisions of this many modules are in memory at once.
MODULES_PER_BATCH = 128
BEFORE_FIRST_DECISION = -1
_CACHE_VERSION = 1


class Variant(NamedTuple):
    """A compile that replays the log up to `position`, after which `policy` decides."""

    policy: Policy
    position: int = BEFORE_FIRST_DECISION
    action: Any = None
    """The action at `position`, or None for the logged one."""
    is_limited: bool = False
    rejoins: bool = False
    """Whether `policy` decides only until the end of the function."""
    keeps_object: bool = False
    """Whether the output is stored in the cache, under its digest."""


class ModuleOutcomes(NamedTuple):
    replayed: CompileOutcome
    variants: dict[Variant, CompileOutcome]


class _VerifiedModule(NamedTuple):
    recompiler: Recompiler
    outcome: CompileOutcome
    cache_key: str
    """Empty if the outcomes of this module cannot be cached."""


class _Job(NamedTuple):
    module: _VerifiedModule
    variants: Sequence[Variant]


def iter_module_batches(file_numbers: Sequence[int]) -> Iterator[tuple[Sequence[int], str]]:
    """Yield each batch of `file_numbers`, and a suffix for its progress label."""
    count = len(file_numbers)
    for start in range(0, count, MODULES_PER_BATCH):
        batch = file_numbers[start : start + MODULES_PER_BATCH]
        suffix = f" ({start + len(batch):,} of {count:,} modules)"
        yield batch, suffix if len(batch) < count else ""


@dataclass(frozen=True)
class Measurer:
    """Measures modules of one capture. Its methods are sent to workers, so it has no view."""

    linker: Linker | None
    link_digest: str

    @classmethod
    def from_view(cls, view: View) -> Measurer:
        CompileCache().prune()
        return cls(*restore_linker(view, view.modules[0]))

    def measure_variants(
        self, plans: Sequence[tuple[Recompiler, Sequence[Variant]]], label: str, client: Any
    ) -> list[ModuleOutcomes]:
        """Verify that each module reproduces its log, and return the outcomes of its variants."""
        recompilers = [recompiler for recompiler, _ in plans]
        modules = run_jobs("Replaying", self._verify_module, recompilers, client=client)
        slot_share = sum(len(variants) for _, variants in plans) / count_job_slots(client)
        jobs = [
            _Job(module, batch)
            for module, (_, variants) in zip(modules, plans, strict=True)
            for batch in batched(
                variants,
                choose_batch_size(module.recompiler, module.outcome, len(variants), slot_share),
                strict=False,
            )
        ]
        results = run_jobs(
            label,
            self._measure_job,
            jobs,
            unit=" compiles",
            count_units=lambda job: len(job.variants),
            client=client,
        )
        outcomes = chain.from_iterable(results)
        return [
            ModuleOutcomes(module.outcome, {variant: next(outcomes) for variant in variants})
            for module, (_, variants) in zip(modules, plans, strict=True)
        ]

    def _verify_module(self, recompiler: Recompiler) -> _VerifiedModule:
        key, cache = self._compute_module_key(recompiler), recompiler.cache
        # The inputs of a link include libraries that its command does not name, so it always runs.
        is_link = make_invocation(recompiler.module).is_link
        if key and not is_link and (entry := load_entry(cache, key)):
            return _VerifiedModule(replace(recompiler, bitcode=entry[1]), entry[0], key)
        recompiler, outcome = recompiler.verify_replay(self.linker)
        if key and is_link:
            key = compute_digest(key, outcome)
        elif key:
            store_entry(cache, key, outcome, recompiler.bitcode)
        return _VerifiedModule(recompiler, outcome, key)

    def _compute_module_key(self, recompiler: Recompiler) -> str:
        # A score function may depend on any state.
        if callable(recompiler.score) or (self.linker and callable(self.linker.score)):
            return ""
        module = recompiler.module
        with TemporaryDirectory(prefix="tensorlog-") as scratch:
            inputs_digest = compute_inputs_digest(make_invocation(module), Path(scratch), None)
        return inputs_digest and compute_digest(
            _CACHE_VERSION,
            inputs_digest,
            self.link_digest,
            module.name,
            recompiler.settings,
            module.details.is_growth_limited,
            recompiler.recorded,
            recompiler.decisions.actions,
        )

    def _measure_job(self, job: _Job) -> list[CompileOutcome]:
        module, variants = job
        outcomes = {v: outcome for v in variants if (outcome := _load_outcome(module, v))}
        unmeasured_variants = [variant for variant in variants if variant not in outcomes]
        for is_limited in False, True:
            group = [
                v for v in unmeasured_variants if v.policy.decide and v.is_limited == is_limited
            ]
            if should_batch(module.recompiler, module.outcome, len(group), is_limited=is_limited):
                outcomes |= self._measure_batch(module, group)
        for variant in unmeasured_variants:
            if variant not in outcomes:
                policy, recorder = _make_recorded_policy(module.recompiler, variant)
                outcomes[variant] = outcome = module.recompiler.measure(
                    policy, self.linker, keep_object=variant.keeps_object
                )
                _store_outcome(module, variant, outcome, recorder)
        return [outcomes[variant] for variant in variants]

    def _measure_batch(
        self, module: _VerifiedModule, variants: Sequence[Variant]
    ) -> dict[Variant, CompileOutcome]:
        """Return the outcomes of `variants`, or none if they must be compiled separately."""
        recompiler, outcomes = module.recompiler, {}
        policies, recorders = zip(
            *(_make_recorded_policy(recompiler, variant) for variant in variants), strict=True
        )
        with open_verified_batch(recompiler, policies) as objects:
            for variant, recorder, (path, outcome) in zip(
                variants, recorders, objects, strict=False
            ):
                outcome = recompiler.finish_outcome(
                    outcome, path, self.linker, variant.keeps_object
                )
                _store_outcome(module, variant, outcome, recorder)
                outcomes[variant] = outcome
        return outcomes


def _make_recorded_policy(
    recompiler: Recompiler, variant: Variant
) -> tuple[Policy, DecisionRecorder | None]:
    """Return the policy that compiles `variant`, and the recorder of its decision function."""
    recorder = _make_recorder(recompiler, variant)
    if (decide := recorder or variant.policy.decide) is None:
        return variant.policy, None
    if variant.position == BEFORE_FIRST_DECISION:
        return Policy(variant.policy.name, decide, is_limited=variant.is_limited), recorder
    branch = ReplayBranch(variant.position, decide, variant.action, variant.rejoins)
    return recompiler.make_replay(branch, is_limited=variant.is_limited), recorder


def _make_recorder(recompiler: Recompiler, variant: Variant) -> DecisionRecorder | None:
    """Return None for a built-in policy, whose name determines its actions."""
    advisor, decide = recompiler.advisor, variant.policy.decide
    is_custom = decide and not advisor.find_builtin_name(decide)
    return DecisionRecorder(advisor, decide) if decide and is_custom else None


def _compute_variant_key(module: _VerifiedModule, variant: Variant, *, is_builtin: bool) -> str:
    policy = variant.policy
    return compute_digest(
        module.cache_key, policy.name, policy.decide is None, is_builtin, variant[1:]
    )


def _load_outcome(module: _VerifiedModule, variant: Variant) -> CompileOutcome | None:
    recompiler, recorder = module.recompiler, _make_recorder(module.recompiler, variant)
    key = _compute_variant_key(module, variant, is_builtin=not recorder)
    if not (module.cache_key and (entry := load_entry(recompiler.cache, key))):
        return None
    outcome, decisions = entry
    has_object = not variant.keeps_object or recompiler.cache.touch_entry(outcome.output_digest)
    is_valid = has_object and (
        not recorder or recorder.can_repeat(decisions, recompiler.module.name)
    )
    return outcome if is_valid else None


def _store_outcome(
    module: _VerifiedModule,
    variant: Variant,
    outcome: CompileOutcome,
    recorder: DecisionRecorder | None,
) -> None:
    if module.cache_key:
        key = _compute_variant_key(module, variant, is_builtin=not recorder)
        store_entry(module.recompiler.cache, key, outcome, bytes(recorder.log) if recorder else b"")
