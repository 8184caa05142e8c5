"""A compiler process behind two named pipes. Closing the channel terminates it and removes them."""

import os
import re
import select
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from ...errors import CaptureError, UsageError
from ...runtime.jobs import register_cancel_callback
from ...storage.streams import expand_user_path
from ...text_formatting import escape_unprintable
from ..arguments import CompilerCommand, OutputPath
from . import watchdog

MAX_QUOTED_LINES = 12
# The word boundary excludes -Werror in the command line that a crash prints.
_ERROR_PATTERN = re.compile(r"\berror:|undefined reference", re.IGNORECASE)


def parse_command(command: CompilerCommand) -> list[str]:
    """Return the argv of `command`, with the absolute path of its executable."""
    argv = split_command(command)
    if not (executable := shutil.which(os.path.expanduser(argv[0]))):  # noqa: PTH111 (keeps ./)
        raise CaptureError(f"Executable {argv[0]} not found.", "Install it, or pass its full path.")
    return [str(Path(executable).absolute()), *argv[1:]]


def split_command(command: CompilerCommand) -> list[str]:
    """Return the arguments of `command`, which is split like a shell command if it is a string."""
    command = [command] if isinstance(command, os.PathLike) else command
    if isinstance(command, str):
        # shlex would make an argument of a line continuation.
        command = re.sub(r"\\\r?\n", "", command)
    try:
        argv = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    except ValueError as error:
        raise UsageError(f"Cannot split the command into arguments: {error}.") from None
    if not argv:
        raise UsageError("The command is empty. Pass one such as clang -Oz -c a.c.")
    return argv


def run_compiler(argv: list[str], timeout: float | None, working_directory: Path) -> None:
    """Run a command without an advisor, under the watchdog. Raise `CaptureError` if it fails."""
    channel = CompilerChannel(lambda *_: argv, timeout, cwd=working_directory, quiet=True)
    with closing(channel):
        channel.check_exit()


class CompilerChannel:
    def __init__(
        self,
        build_argv: Callable[[str, Path], list[str]],
        timeout: float | None,
        pipe_base: OutputPath = None,
        cwd: Path | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        """Start the command that `build_argv(pipe_base, scratch_directory)` returns.

        With `quiet`, its standard output and its warnings are discarded.
        """
        if not hasattr(os, "mkfifo"):
            raise CaptureError("Capturing requires named pipes, which this system lacks.")
        self._timeout, self._is_quiet = timeout, quiet
        with ExitStack() as cleanup:
            scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tensorlog-")))
            base = str(expand_user_path(pipe_base).absolute() if pipe_base else scratch / "channel")
            for path in Path(base + ".in"), Path(base + ".out"):
                try:
                    os.mkfifo(path, 0o600)
                except OSError as error:
                    raise CaptureError(f"Cannot create pipe {path}: {error.strerror}.") from None
                cleanup.callback(path.unlink, missing_ok=True)
            # With O_RDWR, opening the pipe does not block and writing cannot raise SIGPIPE.
            self._reply_fd = os.open(base + ".in", os.O_RDWR | os.O_NONBLOCK)
            cleanup.callback(os.close, self._reply_fd)
            self._stderr = cleanup.enter_context(tempfile.TemporaryFile())
            # The watchdog keeps this end open, so EOF comes when it exits and not between sources.
            with Path(base + ".out").open("r+b", buffering=0) as write_end:
                self.stream = cleanup.enter_context(Path(base + ".out").open("rb", 1 << 16))
                self._argv = build_argv(base, scratch)
                script = [sys.executable, "-I", "-S", watchdog.__file__]
                self._watchdog = cleanup.enter_context(
                    subprocess.Popen(
                        [*script, str(timeout or 0), base, scratch, *self._argv],
                        cwd=cwd,
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL if quiet else None,
                        stderr=self._stderr,
                        pass_fds=[write_end.fileno()],
                        start_new_session=True,
                    )
                )
            # Closing its stdin is not enough, since a forked child may have inherited that pipe.
            cleanup.callback(self._watchdog.terminate)
            cleanup.enter_context(register_cancel_callback(self._watchdog.terminate))
            self.close = weakref.finalize(self, cleanup.pop_all().close)

    def send_reply(self, data: bytes) -> None:
        """Write `data` to the compiler. If it has exited, the next read detects that."""
        while data:
            try:
                data = data[os.write(self._reply_fd, data) :]
            except BlockingIOError:
                if self._watchdog.poll() is not None:
                    return
                select.select([], [self._reply_fd], [], 0.1)

    def check_exit(self) -> None:
        """Wait for the compiler to exit. Raise if it failed, and forward its warnings if not."""
        status, program = self._watchdog.wait(), Path(self._argv[0]).name
        self._stderr.seek(0)
        lines = self._stderr.read(1 << 20).decode(errors="replace").splitlines()
        if status == watchdog.TIMEOUT_STATUS and self._timeout:
            message = f"{program} timed out after {self._timeout:g} s."
            raise CaptureError(message, *lines[:MAX_QUOTED_LINES])
        if status:
            start = next((i for i, line in enumerate(lines) if _ERROR_PATTERN.search(line)), 0)
            message = f"{program} failed with status {status}:"
            raise CaptureError(message, *lines[start:][:MAX_QUOTED_LINES])
        if not self._is_quiet:
            sys.stderr.writelines(f"{escape_unprintable(line.expandtabs())}\n" for line in lines)
