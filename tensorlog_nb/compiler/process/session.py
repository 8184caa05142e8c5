"""The exchange of observations and actions with a running compiler."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...core.advisors.advisor import Advisor, DecisionFunction
from ...errors import CaptureError
from ...formats.llvm.sequential import read_events
from ...formats.llvm.syntax import EventKind, LogHeader
from ...runtime.threads import is_in_worker, raise_if_cancelled
from ...storage.failures import MalformedDataError, TruncatedDataError
from .channel import CompilerChannel
from .decision import PendingObservation
from .policies import encode_policy_result
from .shadow_compilation import ShadowCompilation
from .transcript import Transcript


class AdvisorSession:
    """`observation` is the pending one, or None before `advance` and after the compiler exits."""

    def __init__(
        self,
        channel: CompilerChannel,
        shadow: ShadowCompilation | None,
        advisor: Advisor,
        module_name: str,
        transcript: Transcript | None,
        on_header: Callable[[], None],
        *,
        merges_contexts: bool,
    ) -> None:
        """Create the session. `merges_contexts` logs all modules as one context."""
        self._channel, self._shadow, self._advisor = channel, shadow, advisor
        self._module_name, self._transcript, self._on_header = module_name, transcript, on_header
        self._merges_contexts = merges_contexts
        self._events, self._context = read_events(channel.stream), ""
        self.observation: PendingObservation | None = None
        self.decision_count = 0
        self.header_count = 0
        """The number of times that the compiler has opened the advisor: once for each module."""
        self.context_names: list[str] = []
        self.header: LogHeader | None = None
        """Declares the features of the observations, once the compiler has opened the advisor."""

    def advance(self) -> None:
        """Wait for the next observation, or for the compiler to exit."""
        try:
            for kind, value, header, payload in self._events:
                if kind is EventKind.OBSERVATION and self.header:
                    record = self._shadow.repair_record(payload) if self._shadow else payload
                    id = self.decision_count if self._merges_contexts else value
                    self.observation = PendingObservation(
                        self.header, self._module_name, self._context, id, record
                    )
                    return
                if kind is EventKind.HEADER:
                    self._handle_header(header)
                elif not (self._merges_contexts and self.context_names):
                    self._handle_context(value)
        except MalformedDataError as error:
            if isinstance(error, TruncatedDataError):
                self._channel.check_exit()
            raise CaptureError(f"Cannot parse the compiler's message: {error}.") from None
        self.observation = None
        self._channel.check_exit()

    def send_reply(self, reply: bytes, outputs: Mapping[str, Any]) -> None:
        """Reply to the pending observation, and wait for the next one."""
        assert self.observation is not None
        self._channel.send_reply(reply)
        if self._shadow:
            self._shadow.channel.send_reply(reply)
        if self._transcript:
            self._transcript.add_decision(self.observation, reply, outputs)
        self.decision_count += 1
        self.advance()

    def answer_remaining(self, decide: DecisionFunction) -> None:
        """Reply to every remaining observation with the action that `decide` returns."""
        advisor, is_cancellable = self._advisor, is_in_worker()
        while (observation := self.observation) is not None:
            if is_cancellable:
                raise_if_cancelled()
            self.send_reply(*encode_policy_result(advisor, observation, decide(observation)))

    def close(self) -> None:
        """Terminate the compiler if it is still running."""
        self._channel.close()
        if self._shadow:
            self._shadow.channel.close()

    def _handle_header(self, header: LogHeader) -> None:
        self._on_header()
        self.header_count += 1
        self.header = LogHeader(header.features)
        if self._transcript and header.advice:
            action = replace(header.advice, name=self._advisor.action)
            self._transcript.declare_features(header.features, action)

    def _handle_context(self, name: str) -> None:
        self._context = name
        self.context_names.append(name)
        if self._transcript:
            self._transcript.start_context(name)
