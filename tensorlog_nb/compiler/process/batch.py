"""Compiling one module under several policies in one process.

Starting clang takes longer than compiling a small module, and `clang -cc1` accepts many inputs.
"""

import shlex
import subprocess
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ...errors import CaptureError
from .compilation import CaptureSettings, Compilation
from .invocation import Invocation
from .policies import Policy, encode_policy_result

_DRIVER_TIMEOUT_SECONDS = 30


def compile_batch(
    invocation: Invocation, policies: Sequence[Policy], settings: CaptureSettings
) -> list[Path]:
    """Compile the bitcode of `invocation` once per policy, and return the paths of the objects.

    `invocation` must write to a scratch directory, and `policies` must agree on `is_limited`.
    Raise `CaptureError` if the command cannot be batched.
    """
    (bitcode_path,) = invocation.sources
    inputs = [invocation.output.with_name(f"batch-{index}.bc") for index in range(len(policies))]
    for path in inputs:
        path.symlink_to(bitcode_path)
    # Without -o, each object is written beside its input.
    batch = invocation.with_argv([*_query_cc1_argv(invocation), *map(str, inputs)])
    compilation = Compilation(batch, policies[0], settings._replace(score=None), is_logged=False)
    with closing(compilation.start(None)) as session:
        session.advance()
        for header_count, policy in enumerate(policies, 1):
            with policy.open_decider(compilation.module) as decide:
                while session.header_count == header_count and (
                    (observation := session.observation) is not None
                ):
                    result = decide(observation)
                    session.send_reply(
                        *encode_policy_result(compilation.advisor, observation, result)
                    )
    objects = [path.with_suffix(".o") for path in inputs]
    if session.header_count != len(policies) or not all(map(Path.is_file, objects)):
        raise CaptureError(f"{invocation.program} did not compile each input of a batch once.")
    return objects


def _query_cc1_argv(invocation: Invocation) -> list[str]:
    """Return the driver's only job, without its input and its output."""
    try:
        listing = subprocess.run(
            [*invocation.argv, "-###"],
            cwd=invocation.working_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=_DRIVER_TIMEOUT_SECONDS,
        ).stderr
        # The driver escapes $, for which shlex would keep the backslash.
        lines = listing.replace("\\$", "$").splitlines()
        jobs = [shlex.split(line) for line in lines if line.startswith(' "')]
    except OSError, ValueError, subprocess.TimeoutExpired:
        jobs = []
    match jobs:
        case [[_, "-cc1", *options, "-o", _, "-x", "ir", _]]:
            return [invocation.argv[0], "-cc1", *options, "-x", "ir"]
    raise CaptureError(f"{invocation.program} does not compile {invocation.name} in one job.")
