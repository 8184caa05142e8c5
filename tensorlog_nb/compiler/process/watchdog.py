"""A script that runs a compiler, and terminates it on a timeout or when its own parent exits.

A compiler whose pipe was closed would otherwise loop forever. The script starts once per compile,
so it avoids `subprocess`, `threading` and `signal`, whose imports take as long as a small compile.
"""

import _signal  # type: ignore[import-not-found]
import os
import select
import sys
import time

TIMEOUT_STATUS = 124
GRACE_SECONDS = 2


def main(timeout: str, pipe_base: str, scratch_directory: str, *argv: str) -> int:
    """Run `argv` for at most `timeout` seconds (0 for no limit), and return its exit status."""
    signal_reader, signal_writer = os.pipe()
    os.set_blocking(signal_writer, False)
    _signal.set_wakeup_fd(signal_writer)
    for signal_number in _signal.SIGTERM, _signal.SIGCHLD:
        _signal.signal(signal_number, lambda *_: None)
    # Every process of the compiler inherits this pipe, so it reaches EOF when all have exited.
    exit_reader, exit_writer = os.pipe()
    os.set_inheritable(exit_writer, True)
    pid = os.posix_spawn(
        argv[0],
        argv,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)],
        setpgroup=0,
        setsigdef=[_signal.SIGPIPE, _signal.SIGXFSZ],
    )
    os.close(exit_writer)

    deadline = time.monotonic() + float(timeout)
    while True:
        remaining_seconds = max(0, deadline - time.monotonic()) if float(timeout) else None
        readable = select.select([0, signal_reader], [], [], remaining_seconds)[0]
        has_exited, wait_status = os.waitpid(pid, os.WNOHANG)
        # SIGCHLD also reports a compiler that was only suspended.
        if has_exited or readable != [signal_reader]:
            break
        if _signal.SIGTERM in os.read(signal_reader, 256):
            break
    try:
        # On SIGTERM, LLVM removes its partial output.
        os.killpg(pid, _signal.SIGTERM)
        select.select([exit_reader], [], [], GRACE_SECONDS)
        os.killpg(pid, _signal.SIGKILL)
    except ProcessLookupError:
        pass
    for suffix in ".in", ".out":
        try:  # noqa: SIM105 (contextlib is slow to import)
            os.unlink(pipe_base + suffix)  # noqa: PTH108 (so is pathlib)
        except OSError:
            pass
    if not has_exited:
        import shutil

        wait_status = os.waitpid(pid, 0)[1]
        shutil.rmtree(scratch_directory, ignore_errors=True)
        if not readable:
            return TIMEOUT_STATUS
    status = os.waitstatus_to_exitcode(wait_status)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
