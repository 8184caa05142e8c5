"""The IPython extension. Unloading reverts exactly what loading added."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from inspect import getdoc
from typing import TYPE_CHECKING, Any

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.magic import Magics, line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.utils.text import DollarFormatter

from ..api.functions import load
from ..api.log import load_listeners
from ..arrays.result import Displayable
from ..errors import TensorLogError, UnknownNameError, UsageError
from ..runtime.progress import is_in_kernel
from ..text_formatting import escape_unprintable, format_count, truncate_text
from .session import NotebookSession, resolve_typed_path

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .command import CommandResult

MAX_PRINTED_CHARACTERS = 1_000_000

_LOAD_OPTIONS = ("--strict", "--trust", "--keys", "--help")
_OPTION = re.compile(r"(?:^|\s)(--[a-zA-Z][\w-]*|-[a-zA-Z]+)(?=[=\s]|$)")
_FLAG = re.compile(r"(?:^|\s)--(strict|trust)(?=\s|$)")
_KEYS = re.compile(r"""(?:^|\s)--keys[=\s]+("[^"]*"|'[^']*'|\S+)""")


@magics_class
class TensorLogMagics(Magics):
    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self.session = NotebookSession(shell)

    @line_magic
    @no_var_expand
    @needs_local_scope
    def load_tensorlog(self, line: str, local_ns: dict[str, Any]) -> Displayable:
        """Load a tensor log and return it. As the last line of a cell, it displays the overview.

        Usage: log = %load_tensorlog [--strict] [--trust] FILE [--keys FILE]

        FILE may contain spaces, quotes, ~, $variable, {expression} and $ENVIRONMENT_VARIABLE.
        --strict raises an error for a truncated or corrupt log, instead of warning.
        --trust allows the compiler command recorded in the log to be run.
        --keys names the records of a trace, from its performance file or a list of names.
        """
        with self._expand_variables(line, local_ns) as expanded_line:
            return self._load_log(expanded_line)

    @line_magic
    @no_var_expand
    @needs_local_scope
    def tensorlog(self, line: str, local_ns: dict[str, Any]) -> object:
        """Run a command on the last loaded log, or on a named one. `%tensorlog help` lists them.

        Usage: %tensorlog COMMAND [LOG] … [> FILE]
        """
        from .commands import COMMANDS
        from .dispatch import iter_output_text, run_command
        from .magic_line import parse_magic_line

        with self._expand_variables(line, local_ns) as expanded_line:
            argv, path = parse_magic_line(expanded_line, self.session.is_log_name, COMMANDS)
            result, request = run_command(argv, self.session)
        if path is not None:
            message = _write_redirected_output(result, path, request.protected_paths)
            print(escape_unprintable(message))
        elif isinstance(result.output, Displayable):
            return result.output
        else:
            _print_with_limit(iter_output_text(result))
        return result.return_value

    @context_matcher()  # type: ignore[untyped-decorator]
    def match_arguments(self, context: CompletionContext) -> SimpleMatcherResult:
        """Complete the argument at the cursor, and suppress IPython's other matchers."""
        line = context.text_until_cursor
        if "tensorlog " not in line:
            return {"completions": []}
        from .completion import get_notebook_completions, is_shadowed_by_identifier

        fragment, texts = get_notebook_completions(line, context.line_with_cursor, self.session)
        completions = [SimpleCompletion(text, type="argument") for text in texts]
        if is_in_kernel() and is_shadowed_by_identifier(fragment, context.full_text):
            # JupyterLab sorts the cell's identifiers first, unless the fragment is empty. So
            # send only the suffixes, with the whole text in the column that shows the type.
            completions = [
                SimpleCompletion(suffix, type=text)
                for text in texts
                if (suffix := text.removeprefix(fragment))
            ]
            fragment = ""
        return {"completions": completions, "matched_fragment": fragment, "suppress": True}

    @contextmanager
    def _expand_variables(self, line: str, local_ns: dict[str, Any]) -> Iterator[str]:
        """Expand `$name` and `{expression}` as IPython does, but report a failed expansion."""
        assert self.shell
        expansion_error = None
        try:
            line = DollarFormatter().vformat(line, [], self.shell.user_ns | local_ns)
        except Exception as error:
            # The text may still be valid: an environment variable, a regex or a literal path.
            expansion_error = error
        try:
            yield line
        except TensorLogError as error:
            if expansion_error is None or not re.search(r"\$\w|\{", error.message):
                raise
            if isinstance(expansion_error, TensorLogError):
                raise expansion_error from None
            cause = f"{type(expansion_error).__name__}: {expansion_error}"
            raise UsageError(f"Cannot expand {truncate_text(line)!r}: {cause}.") from None

    def _load_log(self, line: str) -> Displayable:
        from .magic_line import close_open_quote

        flags, keys = _FLAG.findall(line), _KEYS.search(line)
        text = _KEYS.sub(" ", _FLAG.sub("", line)).strip()
        if not text:
            raise UsageError(
                "FILE is required: %load_tensorlog [--strict] FILE",
                "For a bundled log, import tensorlog_nb as tl, then %load_tensorlog {tl.sample()}",
            )
        path = resolve_typed_path(close_open_quote(text))
        if (option := _OPTION.search(path)) and not self.session.is_log_name(path):
            if option[1] in ("-h", "--help"):
                return _render_docstring(TensorLogMagics.load_tensorlog)
            if option[1] == "--keys":
                raise UsageError("%load_tensorlog: --keys requires a FILE.")
            raise UnknownNameError.from_known_names("option", option[1], _LOAD_OPTIONS)
        return load(
            path,
            strict="strict" in flags,
            trust="trust" in flags,
            keys=resolve_typed_path(keys[1]) if keys else None,
        )


def _render_docstring(function: object) -> Displayable:
    from ..render.display import RenderedOutput
    from ..render.elements import Listing

    return RenderedOutput([Listing([[line] for line in str(getdoc(function)).splitlines()])])


def _write_redirected_output(
    result: CommandResult, path: str, protected_paths: Sequence[str]
) -> str:
    """Write the output of `result` to `path`, and return a confirmation message."""
    from ..query.command_tokenizer import AppendPath
    from ..render.report import is_report_path, save_report
    from ..storage.atomic_output import open_atomic_output
    from .dispatch import iter_output_text

    append = isinstance(path, AppendPath)
    if is_report_path(path) and result.report_content is not None and not append:
        save_report(result.report_content, path, protected_paths)
        return f"Saved the report to {path}."
    if result.output is None:
        raise UsageError(f"This command has no text output, so {path} was not written.")
    line_count = 0
    with open_atomic_output(path, protected_paths, append=append) as file:
        for text in iter_output_text(result):
            file.write(text.encode())
            line_count += text.count("\n")
    return f"{'Added' if append else 'Wrote'} {format_count(line_count, 'line')} to {path}."


def _print_with_limit(texts: Iterable[str]) -> None:
    """Print at most `MAX_PRINTED_CHARACTERS`, since more would stall the browser."""
    chunks, remaining_count = [], MAX_PRINTED_CHARACTERS
    for text in texts:
        chunks.append(text[:remaining_count])
        if (remaining_count := remaining_count - len(text)) < 0:
            chunks.append("…\nOutput truncated. For the complete output, add > FILE.\n")
            break
    print("".join(chunks), end="")


def install_extension(shell: InteractiveShell) -> None:
    uninstall_extension(shell)
    magics = TensorLogMagics(shell)
    shell.register_magics(magics)
    shell.Completer.magic_arg_matchers.append(magics.match_arguments)
    load_listeners.append(magics.session.set_last_log)


def uninstall_extension(shell: InteractiveShell) -> None:
    manager = shell.magics_manager
    if magics := manager.registry.pop(TensorLogMagics.__name__, None):
        for name in magics.magics["line"]:
            manager.magics["line"].pop(name, None)
        shell.configurables.remove(magics)
        load_listeners.remove(magics.session.set_last_log)
        shell.Completer.magic_arg_matchers.remove(magics.match_arguments)
        magics.session.close()
