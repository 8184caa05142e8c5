"""One run of a compiler: the command that starts it, and its result."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from copy import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from ...core.advisors import get_advisor, growth_limit
from ...core.advisors.advisor import OUTLINED_CONTEXT
from ...core.metadata import AdvisedOutput, Metadata, Module, ModuleDetails
from ...core.trail import Location
from ...errors import CaptureError, UsageError
from ...provenance.remarks import read_remarks
from ...storage.file_status import FileStamp, get_file_stamp
from ..arguments import ScoreArgument
from .channel import CompilerChannel
from .invocation import FEATURE_OVERWRITE_VERSIONS, Invocation
from .policies import Policy
from .remark_collection import RemarkCollector, to_trail_path
from .scores import (
    FUNCTIONS_PASS,
    SPILLS_PASS,
    Costs,
    get_score_name,
    list_compiled_functions,
    make_scoring,
    measure_costs,
    validate_score,
)
from .session import AdvisorSession
from .shadow_compilation import ShadowCompilation
from .transcript import Transcript

_FILTERED_REMARKS = "The command's own remark options filter out the required pass. Remove them."
_SANITIZED_BUILD = (
    "Remarks report the limit and each decision's line. They were not enabled, since they would "
    "change the size of this sanitized build. Add -g to the command to enable them."
)
_UNADVISED_INLINING = (
    "It inlined a call that LLVM passes to no advisor, such as that of a function to itself. The "
    "output and the score are those of plain clang, and no other policy can make that decision."
)


class CaptureSettings(NamedTuple):
    advisor: str = "inline"
    score: ScoreArgument = None
    timeout: float | None = None
    with_default: bool = True
    quiet: bool = False
    """Whether the compiler's standard output and warnings are discarded."""
    allow_unused_advisor: bool = False
    """Whether a module on which the advisor's pass does not run produces an empty log."""
    keep_partial_log: bool = True
    """Whether the decisions of a failed compile are left in a file."""


class CompileResult(NamedTuple):
    metadata: Metadata
    costs: Costs | None
    functions: list[str]
    """Every compiled function, if the advisor's contexts are functions."""
    remarks_path: Path
    """Valid until the session is closed."""


@contextmanager
def run_unlogged(
    invocation: Invocation, policy: Policy, settings: CaptureSettings
) -> Iterator[CompileResult]:
    """Run a compile without logging its decisions, which is faster, and yield its result."""
    compilation = Compilation(invocation, policy, settings, is_logged=False)
    with closing(compilation.start(None)) as session:
        session.advance()
        if policy.uses_advisor:
            with policy.open_decider(compilation.module) as decide:
                session.answer_remaining(decide)
        yield compilation.collect_result(session)


class Compilation:
    def __init__(
        self,
        invocation: Invocation,
        policy: Policy,
        settings: CaptureSettings,
        *,
        is_logged: bool = True,
    ) -> None:
        self.invocation, self._policy, self._settings = invocation, policy, settings
        self.advisor = advisor = get_advisor(settings.advisor)
        self._score = score = validate_score(settings.score)
        self._scored_path = None if score in (None, "spills") else invocation.output
        self._is_logged = is_logged
        self.locates_decisions = (
            is_logged
            and policy.uses_advisor
            and bool(advisor.remarks_pass)
            and not invocation.embeds_lines
        )
        self.with_default = settings.with_default and bool(advisor.default_flag)
        self._requires_remarks = score == "spills" or (
            advisor.per_function and not policy.uses_advisor
        )
        if self._requires_remarks and invocation.sources[1:] and not invocation.uses_lld:
            raise UsageError(
                'score="spills" and the register allocator\'s default require a command with one '
                f"source, got {len(invocation.sources)}."
            )
        self._lists_functions = self._requires_remarks or (
            advisor.per_function and score is not None
        )
        self.module = Module(
            invocation.name,
            command=invocation.recorded_argv,
            working_directory=str(invocation.working_directory),
            compiler=invocation.compiler,
            policy=policy.name,
            whole=False,
            details=ModuleDetails(
                advisor=advisor.name,
                with_default=settings.with_default,
                is_growth_limited=policy.is_limited,
                # The parentheses distinguish a function named size from the built-in score.
                score_name=get_score_name(score) + "()" * callable(score),
            ),
        )

    def start(self, transcript: Transcript | None) -> AdvisorSession:
        """Start the compiler. Its decisions are written to `transcript`."""
        invocation, settings = self.invocation, self._settings
        self._stale_output_stamp = self._get_output_stamp()
        self._remarks = RemarkCollector(invocation)
        channel = CompilerChannel(
            self._build_argv,
            settings.timeout,
            cwd=invocation.working_directory,
            quiet=settings.quiet,
        )
        return AdvisorSession(
            channel,
            self._start_shadow(),
            self.advisor,
            invocation.name,
            transcript,
            self._remarks.rotate_file,
            # The modules of a link have one size, so all their decisions share that score.
            merges_contexts=self._score is not None and not self.advisor.per_function,
        )

    def collect_result(self, session: AdvisorSession) -> CompileResult:
        """Measure the output of the compiler, which must have exited."""
        policy, invocation, advisor = self._policy, self.invocation, self.advisor
        remarks_path, digest = self._remarks.merge_files(), self._compute_output_digest()
        functions = list_compiled_functions(remarks_path) if self._lists_functions else []
        if self._requires_remarks and invocation.user_remarks_path and not functions:
            raise CaptureError("The register allocator's remarks are required.", _FILTERED_REMARKS)
        contexts = [*session.context_names, *functions]
        costs = measure_costs(self._score, advisor, invocation, remarks_path, contexts)
        details, warnings = replace(self.module.details, output_digest=digest), {}
        if policy.is_plain and digest and (policy.uses_advisor or invocation.embeds_options):
            advised_output = AdvisedOutput(digest, costs)
            digest, costs = self._compile_without_advisor(digest, costs, contexts)
            if digest != advised_output.digest:
                details = replace(details, output_digest=digest, advised_output=advised_output)
            if costs != advised_output.cost and digest != advised_output.digest:
                title = f"Plain clang inlined without the advisor in {invocation.name}"
                warnings[title] = _UNADVISED_INLINING
        if (
            self._is_logged
            and advisor.no_limit_flag
            and policy.is_limited
            and session.decision_count
        ):
            rejected_calls = self._iter_rejected_calls(remarks_path)
            record = growth_limit.make_limit_record(session.decision_count, rejected_calls)
            details = replace(details, growth_limit=record)
            if advisor.remarks_pass.encode() not in remarks_path.read_bytes():
                reason = _FILTERED_REMARKS if self.locates_decisions else _SANITIZED_BUILD
                warnings["Whether the growth limit was reached is not known"] = reason
        if isinstance(costs, Mapping) and OUTLINED_CONTEXT in costs:
            functions.append(OUTLINED_CONTEXT)
        scoring = make_scoring(self._score, advisor)
        module = replace(self.module, scoring=scoring, whole=True, details=details)
        metadata = Metadata([module], warnings=warnings)
        return CompileResult(metadata, costs, functions * advisor.per_function, remarks_path)

    def _start_shadow(self) -> ShadowCompilation | None:
        invocation = self.invocation
        reports_default = self.with_default and self._policy.uses_advisor
        if not (reports_default and invocation.version in FEATURE_OVERWRITE_VERSIONS):
            return None

        def build_argv(pipe_base: str, scratch_directory: Path) -> list[str]:
            scratch_invocation = invocation.redirect_outputs(scratch_directory)
            return scratch_invocation.build_advisor_argv(
                self.advisor, pipe_base, *self._limit_flags
            )

        timeout, directory = self._settings.timeout, invocation.working_directory
        return ShadowCompilation(CompilerChannel(build_argv, timeout, cwd=directory, quiet=True))

    def _build_argv(self, pipe_base: str, scratch_directory: Path) -> list[str]:
        advisor, invocation = self.advisor, self.invocation
        passes = self._spill_passes or [FUNCTIONS_PASS] * self._lists_functions
        if self.locates_decisions:
            passes.append(advisor.remarks_pass)
        argv = invocation.argv
        if self._policy.uses_advisor:
            flags = [advisor.default_flag] * self.with_default + self._limit_flags
            argv = invocation.build_advisor_argv(advisor, pipe_base, *flags)
        return argv + self._remarks.build_flags(scratch_directory, passes)

    @property
    def _limit_flags(self) -> list[str]:
        flag = self.advisor.no_limit_flag
        return [flag] if flag and not self._policy.is_limited else []

    @property
    def _spill_passes(self) -> list[str]:
        return [FUNCTIONS_PASS, SPILLS_PASS] if self._score == "spills" else []

    def _get_output_stamp(self) -> FileStamp | None:
        return get_file_stamp(path) if (path := self.invocation.known_output) else None

    def _compute_output_digest(self) -> str:
        """Return the digest of the output, or an empty string if this compile wrote none."""
        if self._get_output_stamp() not in (None, self._stale_output_stamp):
            return xxh3_128_hexdigest(self.invocation.output.read_bytes())
        if self._scored_path:
            raise CaptureError(
                f"{self.invocation.program} wrote no file {self._scored_path} to score.",
                "Name its output with -o FILE.",
            )
        return ""

    def _compile_without_advisor(
        self, digest: str, costs: Costs | None, contexts: list[str]
    ) -> tuple[str, Costs | None]:
        """Return the digest and costs of the plain command, which may inline recursive calls."""
        invocation, remarks = self.invocation, RemarkCollector(self.invocation)
        channel = CompilerChannel(
            lambda _, scratch: invocation.argv + remarks.build_flags(scratch, self._spill_passes),
            self._settings.timeout,
            cwd=invocation.working_directory,
            quiet=True,
        )
        with closing(channel):
            channel.check_exit()
            if (plain_digest := self._compute_output_digest()) != digest:
                remarks_path = remarks.merge_files()
                costs = measure_costs(self._score, self.advisor, invocation, remarks_path, contexts)
        return plain_digest, costs

    def _iter_rejected_calls(self, remarks_path: Path) -> Iterator[Location]:
        directory = self.invocation.working_directory
        convert_path = cache(lambda path: path and to_trail_path(path, directory))
        for remark in read_remarks(remarks_path, self.advisor.remarks_pass, growth_limit.REMARK):
            path, line = convert_path(remark.get("File", "")), int(remark.get("Line", 0))
            yield Location(path, line, remark["Function"])
