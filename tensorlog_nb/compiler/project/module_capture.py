"""The capture of one module of a project, on a thread or on a Dask worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import replace
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ...core.advisors import get_advisor
from ...core.advisors.advisor import DecisionFunction
from ...core.metadata import Module
from ...core.observation import Observation
from ...errors import CaptureError, TensorLogError
from ...formats.manifest import ManifestEntry, get_log_path
from ...io.loading import open_view
from ...redaction import redact_diagnostic
from ..cache import CompileCache, compute_digest, compute_file_digest, compute_inputs_digest
from ..process.compilation import CaptureSettings
from ..process.invocation import Invocation
from ..process.policies import POLICY_LOCK, Policy
from ..process.run import capture_module
from .database import CompileCommand
from .reuse import has_same_actions


class CaptureJob(NamedTuple):
    compile: CompileCommand
    existing_entry: ManifestEntry | None


class CaptureOutcome(NamedTuple):
    entry: ManifestEntry
    output_digest: str = ""
    is_reused: bool = False
    error: CaptureError | None = None


@dataclass(frozen=True)
class ModuleCapturer:
    """Writes new logs only to `drafts_directory`, since it may run on another machine."""

    log_directory: Path
    drafts_directory: Path
    settings: CaptureSettings
    policy: Policy
    object_cache: CompileCache | None
    """Where objects are stored by their digest, if they are needed afterwards."""

    def __call__(self, job: CaptureJob) -> CaptureOutcome:
        name, options = job.compile.name, job.compile.argv
        try:
            invocation = job.compile.to_invocation()
            options = invocation.options
            with TemporaryDirectory(prefix="tensorlog-") as scratch:
                return self._capture_or_reuse(invocation, job.existing_entry, Path(scratch))
        except CaptureError as error:
            self._remove_draft_notes(error)
            # The manifest and every later report of the directory contain this text.
            text = " ".join([error.message, *error.next_steps[:1]]).rstrip(".")
            entry = job.existing_entry or ManifestEntry(name)
            entry = replace(entry, failure=redact_diagnostic(text, options))
            return CaptureOutcome(entry, error=error.with_traceback(None))
        except Exception as error:
            self._remove_draft_notes(error)
            error.add_note(f"The module was {name}.")
            raise

    def _capture_or_reuse(
        self, invocation: Invocation, entry: ManifestEntry | None, scratch_directory: Path
    ) -> CaptureOutcome:
        settings, policy, digest = self.settings, _SerializedPolicy(self.policy), ""
        # A score function may have changed, and there is no object to call it on.
        if not callable(settings.score):
            digest = compute_inputs_digest(invocation, scratch_directory, settings.timeout)
        # These flags change the compiler's options, whichever actions the policy returns.
        flags = policy.uses_advisor, policy.is_limited, policy.is_plain
        digest = digest and compute_digest(digest, flags)
        is_unchanged = digest and entry and entry.inputs_digest == digest
        if (
            is_unchanged
            and entry
            and (module := self._find_reusable_module(invocation, entry, policy))
        ):
            entry = replace(entry, failure="", is_current=True)
            return CaptureOutcome(entry, module.details.output_digest, is_reused=True)
        draft = get_log_path(self.drafts_directory, invocation.name)
        draft.parent.mkdir(parents=True, exist_ok=True)
        scratch_invocation = invocation.redirect_outputs(scratch_directory)
        (module,) = capture_module(scratch_invocation, policy, settings, draft).metadata.modules
        if self.object_cache:
            self.object_cache.store(
                module.details.output_digest, scratch_invocation.output.read_bytes()
            )
        entry = ManifestEntry(module.name, digest, compute_file_digest(draft), policy.feature_count)
        return CaptureOutcome(entry, module.details.output_digest)

    def _find_reusable_module(
        self, invocation: Invocation, entry: ManifestEntry, policy: Policy
    ) -> Module | None:
        """Return the module of the existing log, if compiling again would reproduce that log."""
        path, advisor = get_log_path(self.log_directory, entry.module), self.settings.advisor
        if entry.log_digest != compute_file_digest(path):
            return None
        module, cache = open_view(path).metadata.modules[0], self.object_cache
        is_reusable = (
            module.command == invocation.recorded_argv
            and (cache is None or cache.touch_entry(module.details.output_digest))
            and has_same_actions(policy, get_advisor(advisor), module, path, entry.feature_count)
        )
        return module if is_reusable else None

    def _remove_draft_notes(self, error: Exception) -> None:
        """Remove references to the drafts directory from `error`, since it will be deleted."""
        name = self.drafts_directory.name
        if isinstance(error, TensorLogError):
            error.next_steps = tuple(step for step in error.next_steps if name not in step)
        error.__notes__ = [note for note in getattr(error, "__notes__", ()) if name not in note]


class _SerializedPolicy(Policy):
    """Calls a policy under `POLICY_LOCK`, and records how many features the compiler sends."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(
            policy.name, policy.decide, is_limited=policy.is_limited, is_plain=policy.is_plain
        )
        self._policy, self.uses_advisor, self.feature_count = policy, policy.uses_advisor, 0

    @contextmanager
    def open_decider(self, module: Module) -> Iterator[DecisionFunction]:
        def decide_with_lock(observation: Observation) -> Any:
            self.feature_count = self.feature_count or len(observation)
            with POLICY_LOCK:
                return decide(observation)

        with self._policy.open_decider(module) as decide:
            yield decide_with_lock
