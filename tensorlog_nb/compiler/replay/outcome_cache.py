"""The cache entries of measured compiles.

An entry is keyed by the compiler, the inputs and the replayed actions. The actions after the
branch come from a policy that may be any function, so the entry also stores the observations that
the policy received. It is valid only while the policy returns the same actions for them.
"""

import io
import json
from compression import zstd
from contextlib import suppress
from typing import Any

import numpy as np

from ...arrays.spec import TensorSpec
from ...core.advisors.advisor import Advisor, DecisionFunction
from ...core.observation import Observation
from ...errors import TensorLogError, WriteError
from ...formats.llvm.syntax import LogHeader
from ...formats.llvm.writer import encode_event, encode_header, encode_observation
from ..cache import CompileCache
from ..process.decision import PendingObservation, iter_logged_decisions
from ..process.policies import POLICY_LOCK, encode_policy_result
from .recompilation import CompileOutcome


class DecisionRecorder:
    """Calls a policy under `POLICY_LOCK`, and logs its observations and replies."""

    def __init__(self, advisor: Advisor, decide: DecisionFunction) -> None:
        self._advisor, self._decide = advisor, decide
        self._context: str | None = None
        self.log = bytearray()

    def __call__(self, observation: Observation) -> Any:
        assert isinstance(observation, PendingObservation)
        result, reply = self._call_policy(observation)
        if not self.log:
            reply_spec = TensorSpec("reply", 0, (len(reply),), np.dtype(np.uint8))
            self.log += encode_header(LogHeader((*observation.header.features, reply_spec)))
        if observation.context != self._context:
            self._context = observation.context
            self.log += encode_event(context=self._context)
        self.log += encode_observation(observation.id, observation.record + reply)
        return result

    def can_repeat(self, log: bytes, module_name: str) -> bool:
        """Return whether the policy still returns every reply in `log`."""
        with suppress(TensorLogError):
            return all(
                self._call_policy(observation)[1] == logged_record.tobytes()
                for observation, logged_record in iter_logged_decisions(
                    io.BytesIO(log), module_name, -1
                )
            )
        return False

    def _call_policy(self, observation: Observation) -> tuple[Any, bytes]:
        with POLICY_LOCK:
            result = self._decide(observation)
        return result, encode_policy_result(self._advisor, observation, result)[0]


def load_entry(cache: CompileCache, key: str) -> tuple[CompileOutcome, bytes] | None:
    """Return the outcome and the payload of an entry, or None if it is absent or corrupt."""
    with suppress(zstd.ZstdError):
        if data := cache.load(key):
            line, _, payload = zstd.decompress(data).partition(b"\n")
            return CompileOutcome(*json.loads(line)), payload
    return None


def store_entry(cache: CompileCache, key: str, outcome: CompileOutcome, payload: bytes) -> None:
    data = json.dumps(outcome).encode() + b"\n" + payload
    # The measurement is still valid if the cache is read-only or full.
    with suppress(WriteError):
        cache.store(key, zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}))
