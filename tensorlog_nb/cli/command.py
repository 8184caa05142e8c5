"""The definition, request and result types shared by notebook and shell commands."""

import json
import math
import os
import pkgutil
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ..api.functions import load
from ..api.log import Log
from ..arrays.result import Displayable
from ..core.view import View, get_view
from ..errors import UsageError

if TYPE_CHECKING:
    from .session import NotebookSession


class ExitStatus(IntEnum):
    """Exit codes."""

    SUCCESS = 0
    SERIOUS_FINDINGS = 1
    USAGE_ERROR = 2
    FAILURE = 3
    CORRUPT_LOG = 4
    INTERRUPTED = 130


@dataclass(frozen=True)
class CommandResult:
    output: Displayable | Iterator[str] | None
    """A displayable result, or text chunks that include their newlines."""
    get_json_data: Callable[[], Any] | None = None
    """Returns the data for `--json`."""
    status: ExitStatus = ExitStatus.SUCCESS
    return_value: object = None
    """The return value of the magic, if `output` is not displayable."""
    report_source: Displayable | None = None
    """The complete result for `--report`, if `output` is truncated or decorated."""

    @property
    def report_content(self) -> Displayable | None:
        content = self.output if self.report_source is None else self.report_source
        return content if isinstance(content, Displayable) else None


@dataclass
class CommandRequest:
    arguments: Namespace
    session: NotebookSession | None
    """None in the shell."""
    program_argv: Sequence[str] = ()
    """The arguments after `--`."""
    opened_logs: list[Log] = field(default_factory=list)

    @cached_property
    def log(self) -> Log:
        log, arguments = self.resolve_log(self.arguments.log), self.arguments
        return self.apply_common_options(
            log.with_remarks(arguments.remarks) if arguments.remarks else log
        )

    @property
    def view(self) -> View:
        return get_view(self.log)

    def apply_common_options(self, log: Log) -> Log:
        """Return `log` with the options that all commands share applied."""
        arguments = self.arguments
        log = log.with_source_root(arguments.root) if arguments.root else log
        if arguments.action or arguments.default or arguments.mask:
            log = log.with_roles(
                action=arguments.action, default=arguments.default, mask=arguments.mask
            )
        if arguments.with_policy:
            log = log.with_policy(self.resolve_policy(arguments.with_policy))
        log = log if arguments.context is None else log.context(arguments.context)
        return log if arguments.where is None else log.where(arguments.where)

    @property
    def notebook_session(self) -> NotebookSession:
        """The session, for commands that are unavailable in the shell."""
        assert self.session
        return self.session

    @property
    def protected_paths(self) -> list[str]:
        last_log = self.session and self.session.last_log
        logs = [*self.opened_logs, last_log] if isinstance(last_log, Log) else self.opened_logs
        return [path for log in logs for path in get_view(log).origin.real_paths]

    def resolve_log(self, name: str | None) -> Log:
        keys = None
        if key_files := getattr(self.arguments, "keys", None):
            if len(key_files) <= len(self.opened_logs):
                raise UsageError(
                    f"Expected one --keys option per log, got {len(key_files)}.",
                    "Record order differs between traces, so pass --keys once for each log.",
                )
            keys = key_files[len(self.opened_logs)]
        if self.session:
            self.opened_logs.append(self.session.resolve_log(name, keys))
        else:
            self.opened_logs.append(load(resolve_input_file(name or "-"), keys=keys))
        return self.opened_logs[-1]

    def resolve_policy(self, name: str | None) -> Any:
        """Resolve a variable or MODULE:FUNCTION. Return a built-in name or a path unchanged."""
        variable = self.session.get_variable(name) if self.session and name else None
        if callable(variable) or isinstance(variable, Log):
            return variable
        if not name or not re.fullmatch(r"[\w.]+:[\w.]+", name) or os.path.exists(name):  # noqa: PTH110
            return name
        # Unlike `python -m`, a console script does not have the working directory on sys.path.
        if "" not in sys.path:
            sys.path.append("")
        try:
            return pkgutil.resolve_name(name.replace(".py:", ":"))
        except (ImportError, AttributeError, ValueError) as error:
            raise UsageError(f"Policy {name!r} cannot be imported: {error}.") from None


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    run: Callable[[CommandRequest], CommandResult]
    add_arguments: Callable[[ArgumentParser], object] = lambda parser: None
    takes_log: bool = True
    is_available_in_shell: bool = True
    takes_program_argv: bool = False


def resolve_input_file(name: str) -> Any:
    return sys.stdin.buffer if name == "-" else name


def format_json(data: Any) -> str:
    """Return strict JSON, with non-finite floats as the strings "nan", "inf" and "-inf"."""
    return json.dumps(_to_json_value(data), allow_nan=False)


def _to_json_value(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf" and np.isfinite(value).all():
        return value.tolist()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
