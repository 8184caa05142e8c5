"""Running the recorded command of a trusted log again, in a scratch directory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from ...analysis.episodes import compute_context_scores
from ...core.advisors import get_advisor
from ...core.advisors.advisor import Advisor
from ...core.metadata import LINKED_SIZE, Module
from ...core.view import View, cache_per_view
from ...errors import CaptureError, UsageError
from ...redaction import has_redacted_values, redact_command, redact_home
from ...text_formatting import format_list
from ..arguments import ScoreArgument
from ..cache import CompileCache
from ..process.channel import run_compiler
from ..process.compilation import CaptureSettings, run_unlogged
from ..process.invocation import Invocation
from ..process.linker import Linker
from ..process.policies import DEFAULT, Policy, ReplayPolicy
from ..process.replay_policy import RecordedDecisions, ReplayBranch, ReplayError
from ..process.run import capture_module
from ..process.scores import BUILTIN_SCORES, sum_costs
from ..process.sizes import measure_function_sizes

# Some passes depend on use-list order, which bitcode otherwise discards.
FRONT_END_FLAGS = [
    "-emit-llvm",
    "-Xclang",
    "-disable-llvm-passes",
    "-Xclang",
    "-emit-llvm-uselists",
]
RECAPTURE_ADVICE = "The sources or the compiler have changed since the capture. Capture again."
PLAIN_POLICY = Policy(DEFAULT, None, is_limited=False, is_plain=True)
"""Runs the command without an advisor."""


class CostChange(NamedTuple):
    change: float
    object_change: float | None
    """The change of the object's size, if `change` is that of the linked file."""


class CompileOutcome(NamedTuple):
    output_digest: str
    cost: float | None
    linked_cost: float | None = None

    def subtract(self, other: CompileOutcome) -> CostChange:
        if self.cost is None or other.cost is None:
            raise UsageError("score returned no cost for this module, so its change is unknown.")
        if self.linked_cost is None or other.linked_cost is None:
            return CostChange(self.cost - other.cost, None)
        return CostChange(self.linked_cost - other.linked_cost, self.cost - other.cost)


class RecompiledModule(NamedTuple):
    view: View
    outcome: CompileOutcome
    function_sizes: dict[str, int]


@dataclass(frozen=True, eq=False)
class Recompiler:
    """Compiles one module of a log with other actions. It has no view, so it is cheap to pickle."""

    module: Module
    decisions: RecordedDecisions
    score: ScoreArgument
    recorded: CompileOutcome
    """The outcome of the capture, which for the default policy is that of the plain command."""
    cache: CompileCache
    bitcode: bytes = b""
    """The front end's output, once it is verified to reproduce the log."""

    @classmethod
    def from_view(cls, view: View) -> Recompiler:
        """Create the recompiler for the view of one whole module that passed `require_trust`."""
        module = view.modules[0]
        if not module.whole or (view.contexts.lengths != view.contexts.full_lengths).any():
            raise UsageError(
                f"The log contains only a part of the compile of {module.name}.",
                "Use the log of the whole compile, or a selection from that log.",
            )
        advisor, link = get_module_advisor(module), module.details.link
        decisions = RecordedDecisions.from_view(view, module.name, advisor, advisor.action)
        recorded_outcome = _read_outcome(view)._replace(linked_cost=link.cost if link else None)
        score = "size" if link else resolve_score(view, module.details.score_name or "size")
        return cls(module, decisions, score, recorded_outcome, CompileCache())

    @property
    def advisor(self) -> Advisor:
        return get_module_advisor(self.module)

    @property
    def settings(self) -> CaptureSettings:
        return CaptureSettings(
            self.advisor.name,
            self.score,
            with_default=self.module.details.with_default,
            quiet=True,
            allow_unused_advisor=True,
            keep_partial_log=False,
        )

    @property
    def output_policy(self) -> Policy:
        """The policy that reproduces the output of the capture."""
        is_plain = self.module.details.advised_output or is_default_capture(self.module)
        return PLAIN_POLICY if is_plain else self.make_replay()

    @property
    def replay_digest(self) -> str:
        """The digest that the capture recorded for the output of a replay."""
        return self._get_expected_outcome(self.make_replay()).output_digest

    def make_replay(
        self, branch: ReplayBranch | None = None, *, name: str = "", is_limited: bool | None = None
    ) -> ReplayPolicy:
        """Return a replay of the log, by default with its policy name and growth limit."""
        is_limited = self.module.details.is_growth_limited if is_limited is None else is_limited
        return ReplayPolicy(
            name or self.module.policy, self.decisions, branch, is_limited=is_limited
        )

    def measure(
        self, policy: Policy, linker: Linker | None = None, *, keep_object: bool = False
    ) -> CompileOutcome:
        """Compile with `policy`, without a log. `keep_object` stores the output in the cache."""
        with (
            self.open_invocation() as invocation,
            run_unlogged(invocation, policy, self.settings) as result,
        ):
            digest = result.metadata.modules[0].details.output_digest
            cost = None if result.costs is None else sum_costs(result.costs)
            outcome = CompileOutcome(digest, cost)
            return self.finish_outcome(outcome, invocation.known_output, linker, keep_object)

    def finish_outcome(
        self, outcome: CompileOutcome, output: Path | None, linker: Linker | None, keep_object: bool
    ) -> CompileOutcome:
        """Return `outcome` with the linked cost of `output`, which `keep_object` also caches."""
        if output and keep_object:
            self.cache.store(outcome.output_digest, output.read_bytes())
        if not (output and linker):
            return outcome
        # Restoring the linker verified the recorded size, but a score function may be noisy.
        if outcome.output_digest == self.recorded.output_digest and not callable(linker.score):
            return outcome._replace(linked_cost=self.recorded.linked_cost)
        return outcome._replace(linked_cost=linker.measure({self.module.name: output}).cost)

    def capture(self, policy: Policy, *, aliases: bool = False) -> RecompiledModule:
        """Compile with `policy`, and return the log and the sizes of the functions."""
        with self.open_invocation() as invocation:
            view = capture_module(invocation, policy, self.settings)
            outcome, sizes = _read_outcome(view), dict[str, int]()
            if self.module.details.link:
                self.cache.store(outcome.output_digest, invocation.output.read_bytes())
            if self.score:
                # A score function may measure an output that is not an object file.
                with suppress(CaptureError, OSError):
                    sizes = measure_function_sizes(invocation.output, invocation, aliases=aliases)
        return RecompiledModule(view, outcome, sizes)

    def check_reproduced(self, policy: Policy, actual: CompileOutcome) -> None:
        """Raise `ReplayError` unless `actual`, the outcome of repeating the log, is as recorded."""
        expected, name = self._get_expected_outcome(policy), self.module.name
        if actual.output_digest and actual.output_digest == expected.output_digest:
            return
        if expected.cost is not None and actual.cost != expected.cost:
            raise ReplayError(
                f"The same actions now compile {name} to a cost of {actual.cost}, "
                f"expected {expected.cost}.",
                self._explain_mismatch(),
            )
        # A capture enables remarks, which add locations to any bitcode in the output.
        digest = self.capture(policy).outcome.output_digest
        # An output that embeds its own path or a timestamp differs in every compile.
        if digest not in ("", expected.output_digest) and (
            digest == actual.output_digest or digest == self.capture(policy).outcome.output_digest
        ):
            message = f"The same actions now compile {name} to a different output."
            raise ReplayError(message, self._explain_mismatch())

    def verify_replay(self, linker: Linker | None) -> tuple[Recompiler, CompileOutcome]:
        """Reproduce the log. Return a recompiler that reuses bitcode if safe, and the outcome."""
        replay, fast_outcome = self.make_replay(), None
        with suppress(CaptureError):
            if (bitcode_recompiler := replace(self, bitcode=self._run_front_end())).bitcode:
                fast_outcome = bitcode_recompiler.measure(replay, linker)
        if fast_outcome and fast_outcome.output_digest == self.replay_digest:
            return bitcode_recompiler, fast_outcome
        self.check_reproduced(replay, outcome := self.measure(replay, linker))
        return bitcode_recompiler if fast_outcome and fast_outcome[1:] == outcome[
            1:
        ] else self, outcome

    @contextmanager
    def open_invocation(self) -> Iterator[Invocation]:
        """Yield the recorded command, with its outputs redirected to a temporary directory."""
        try:
            with TemporaryDirectory(prefix="tensorlog-") as scratch:
                invocation = make_invocation(self.module).redirect_outputs(Path(scratch))
                yield _substitute_bitcode(invocation, self.bitcode) if self.bitcode else invocation
        except CaptureError as error:
            steps = (
                [self._explain_mismatch()] if isinstance(error, ReplayError) else error.next_steps
            )
            raise type(error)(*map(redact_home, (error.message, *steps))) from None

    def _get_expected_outcome(self, policy: Policy) -> CompileOutcome:
        advised_output = self.module.details.advised_output
        if not (advised_output and policy.uses_advisor):
            return self.recorded
        return CompileOutcome(
            advised_output.digest,
            None if advised_output.cost is None else sum_costs(advised_output.cost),
        )

    def _run_front_end(self) -> bytes:
        """Return unoptimized bitcode, or b"" unless one source is compiled to an object."""
        with self.open_invocation() as invocation:
            suffixes = [source.suffix for source in invocation.sources]
            if len(suffixes) != 1 or suffixes[0] in (".bc", ".ll") or "-c" not in invocation.argv:
                return b""
            run_compiler(invocation.argv + FRONT_END_FLAGS, None, invocation.working_directory)
            return invocation.output.read_bytes()

    def _explain_mismatch(self) -> str:
        current, recorded_compiler = make_invocation(self.module).compiler, self.module.compiler
        is_same = current == recorded_compiler
        return (
            RECAPTURE_ADVICE
            if is_same
            else f"The compiler was {recorded_compiler}, and is now {current}."
        )


def make_invocation(module: Module) -> Invocation:
    if not (directory := Path(module.working_directory)).is_dir():
        raise CaptureError(f"{module.name} was compiled in {directory}, which no longer exists.")
    return Invocation(list(module.command), directory, module.name)


def get_module_advisor(module: Module) -> Advisor:
    return get_advisor(module.details.advisor)


def get_score_unit(module: Module) -> str:
    if link := module.details.link:
        return "linked bytes" if link.measure == LINKED_SIZE else link.measure
    is_size = module.details.score_name in ("", "size")
    return "bytes" if is_size or not module.scoring else module.scoring.measure


def get_whole_module(view: View, file_number: int) -> View:
    """Return all of a module, whichever part of it `view` selects."""
    return _get_whole_log(view).files.select_by_position(file_number)


def is_captured(module: Module) -> bool:
    return bool(module.command and module.details.advisor)


def is_default_capture(module: Module) -> bool:
    # A user's function may also be named default, but it runs under the growth limit.
    return module.policy == DEFAULT and not module.details.is_growth_limited


def require_trust(view: View, modules: Sequence[Module]) -> None:
    """Raise `UsageError` unless all `modules` record complete commands that may be run."""
    if not modules or not all(map(is_captured, modules)):
        raise UsageError(
            "This log does not record the command that produced it, so it cannot be recompiled.",
            "Create one that does with tl.capture(command, policy=log).",
        )
    links = {module.details.link for module in modules}
    commands = [module.command for module in modules] + [link.command for link in links if link]
    if any(map(has_redacted_values, commands)):
        raise UsageError(
            "This log was exported without the values of its -D options, so its command cannot "
            "be run again.",
            "Replay it with the full command, as tl.capture(command, policy=log), or save it "
            "again with include_defines=True.",
        )
    if not view.access.is_trusted:
        message = (
            "This would run a command that the log records, and a log can contain any command: "
            f"{redact_command(commands[0])} (in {redact_home(modules[0].working_directory)})."
        )
        if other_commands := commands[1:]:
            programs = sorted({redact_home(command[0]) for command in other_commands if command})
            message += f" It has {len(other_commands):,} more, which run {format_list(programs)}."
        raise UsageError(
            message, "If you trust it, use tl.load(path, trust=True), or --trust on a command."
        )


def require_uniform_modules(modules: Sequence[Module]) -> None:
    """Raise `UsageError` unless the costs of all `modules` can be added."""
    if len({(m.details.advisor, get_score_unit(m), m.details.link) for m in modules}) > 1:
        raise UsageError(
            "These modules differ in their advisor, score or link.",
            "Select the modules of one capture.",
        )


def resolve_score(view: View, name: str) -> ScoreArgument:
    """Return the score of the capture behind `view`, which the log records as `name`."""
    if name in BUILTIN_SCORES:
        return name
    if not callable(score := getattr(view.access.capture_callbacks, "score", None)):
        raise UsageError(
            f"This log was scored by the function {name}, which is not saved with it.",
            "Pass the function again with tl.capture(command, policy=log, score=function).",
        )
    return score  # type: ignore[no-any-return]


@cache_per_view
def _get_whole_log(view: View) -> View:
    # Cached, so that the contexts are indexed once for all modules.
    return view.select_all()


def _read_outcome(view: View) -> CompileOutcome:
    scores = compute_context_scores(view)
    cost = None if scores is None or not np.ma.count(scores) else sum_costs(scores.sum())
    return CompileOutcome(view.modules[0].details.output_digest, cost)


def _substitute_bitcode(invocation: Invocation, bitcode: bytes) -> Invocation:
    """Return `invocation` with its source replaced by a file that contains `bitcode`."""
    path = invocation.output.with_name("front-end.bc")
    path.write_bytes(bitcode)
    argv = []
    for argument in invocation.argv:
        is_source = invocation.working_directory / argument == invocation.sources[0]
        argv += ["-x", "ir", str(path)] if is_source else [argument]
    return invocation.with_argv([*argv, "-Qunused-arguments"])
