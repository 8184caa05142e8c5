"""When the compiles of a small module share a process, and the check that they may."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ...errors import CaptureError
from ..cache import compute_file_digest
from ..process.batch import compile_batch
from ..process.policies import Policy
from ..process.replay_policy import ReplayBranch
from ..process.sizes import measure_text_size
from .recompilation import CompileOutcome, Recompiler, make_invocation

# Starting a compiler takes about as long as compiling this much bitcode.
STARTUP_BYTES = 8 << 10
# These bound a batch to a few seconds, which is the most that an interrupt discards.
MAX_BATCH_BYTES, MAX_BATCH_SIZE = 1 << 20, 64


def should_batch(
    recompiler: Recompiler, replayed: CompileOutcome, compile_count: int, *, is_limited: bool
) -> bool:
    """Return whether one process can run `compile_count` compiles verifiably, and is faster."""
    # An object that embeds its path or its options would fail the check of every batch.
    is_reproducible = replayed.output_digest == recompiler.replay_digest
    # The process has one growth limit, under which the log must replay too.
    can_replay = recompiler.module.details.is_growth_limited or not is_limited
    # Other scores need the remarks or the output path of each compile.
    is_sized = recompiler.score == "size" and not recompiler.advisor.per_function
    # A batch starts two processes, and adds one compile.
    is_faster = 0 < len(recompiler.bitcode) < (compile_count - 2) * STARTUP_BYTES
    if not (is_reproducible and can_replay and is_sized and is_faster):
        return False
    return not make_invocation(recompiler.module).embeds_options


def choose_batch_size(
    recompiler: Recompiler, replayed: CompileOutcome, compile_count: int, slot_share: float
) -> int:
    """Return the size of equal batches. `slot_share` is the number of compiles per job slot."""
    byte_limit = MAX_BATCH_BYTES // max(1, len(recompiler.bitcode))
    limit = max(1, min(MAX_BATCH_SIZE, byte_limit, math.ceil(slot_share)))
    size = math.ceil(compile_count / max(1, math.ceil(compile_count / limit)))
    is_limited = recompiler.module.details.is_growth_limited
    return size if should_batch(recompiler, replayed, size, is_limited=is_limited) else 1


@contextmanager
def open_verified_batch(
    recompiler: Recompiler, policies: Sequence[Policy]
) -> Iterator[list[tuple[Path, CompileOutcome]]]:
    """Yield the object and the outcome of each policy, or an empty list if the batch failed.

    The batch ends with a replay of the log, whose object must be the recorded one. That detects a
    compile that depends on earlier ones, and a wrapper that `-cc1` bypasses.
    """
    # Without the growth limit, the compiler also sends the calls that the limit rejected.
    rejection = ReplayBranch(len(recompiler.decisions) - 1, recompiler.advisor.policies["never"])
    replay = recompiler.make_replay(rejection, is_limited=policies[0].is_limited)
    with recompiler.open_invocation() as invocation:
        paths: list[Path] = []
        # If the error is not caused by batching, the separate compiles raise it again.
        with suppress(CaptureError):
            *objects, replayed_object = compile_batch(
                invocation, [*policies, replay], recompiler.settings
            )
            paths = (
                objects if compute_file_digest(replayed_object) == recompiler.replay_digest else []
            )
        yield [
            (path, CompileOutcome(compute_file_digest(path), measure_text_size(path, invocation)))
            for path in paths
        ]
