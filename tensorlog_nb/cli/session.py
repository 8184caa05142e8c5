"""Per-shell state of the extension, and the reversible changes that it makes to the shell."""

import os
import re
import shlex
import unicodedata
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ..api.log import Log
from ..arrays.wrapping import wrap_array
from ..core.view import get_view
from ..errors import LogNotFoundError, UsageError
from ..render.screen import screen
from ..runtime.progress import is_in_kernel
from ..storage.streams import expand_user_path
from ..text_formatting import find_close_matches

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

# Classes given by name need not be imported.
_ARRAY_CLASSES = (np.ndarray, "torch.Tensor", "jaxlib._jax.ArrayImpl")


class NotebookSession:
    def __init__(self, shell: InteractiveShell) -> None:
        self.last_log: Log | None = None
        self._shell = shell
        self._undo_width, self._undo_arrays = ExitStack(), ExitStack()

    def close(self) -> None:
        self._undo_width.close()
        self._undo_arrays.close()

    def set_last_log(self, log: Log) -> None:
        self.last_log = log

    def get_variable(self, name: str) -> Any:
        return self._shell.user_ns.get(name)

    def bind_variable(self, name: str, value: object) -> str:
        """Assign `value` and return its name, which gains "_" if `name` has another type."""
        while not isinstance(self._shell.user_ns.get(name, value), type(value)):
            name += "_"
        self._shell.user_ns[name] = value
        return name

    def list_log_variables(self) -> list[str]:
        variables = self._shell.user_ns.items()
        return [name for name, value in variables if isinstance(value, Log) and name[0] != "_"]

    def is_log_name(self, name: str) -> bool:
        from ..formats.watch_files import find_rank_paths

        if isinstance(self.get_variable(name), Log):
            return True
        # An empty path would resolve to the working directory.
        path = expand_user_path(name)
        return bool(name and (os.path.exists(path) or find_rank_paths(path)))  # noqa: PTH110

    def resolve_log(self, name: str | None, keys: str | None = None) -> Log:
        """Return the log in a variable or file, or else `last_log`, which is not changed."""
        from ..formats.trace.keys import apply_keys
        from ..io.loading import open_view

        if name is None and self.last_log is None:
            raise UsageError("No log is loaded.", "Run %load_tensorlog FILE first.")
        if isinstance(log := self.last_log if name is None else self.get_variable(name), Log):
            return apply_keys(get_view(log), keys).to_log() if keys else log

        path = resolve_typed_path(name or "")
        try:
            return Log(open_view(path, keys=keys))
        except LogNotFoundError as error:
            if matches := find_close_matches(path, self.list_log_variables()):
                suggestion = f"Did you mean the variable {matches[0]!r}?"
                raise LogNotFoundError(error.message, suggestion) from None
            raise

    def set_width(self, width: str) -> None:
        """Set the text width to a number of columns, "auto" or "off"."""
        undo, measured_columns = self._undo_width, screen.measured_columns
        undo.close()
        undo.callback(screen.reset)
        if width == "auto":
            # The previous measurement applies until the page reports a new one.
            screen.measured_columns = measured_columns
            undo.callback(np.set_printoptions, linewidth=np.get_printoptions()["linewidth"])
            self._shell.events.register("pre_run_cell", _set_numpy_linewidth)
            undo.callback(self._shell.events.unregister, "pre_run_cell", _set_numpy_linewidth)
            if is_in_kernel():
                from ..widgets.width_probe import WidthProbe

                probe = WidthProbe()
                undo.callback(probe.close)
                probe.display_and_measure()
            _set_numpy_linewidth()
        elif width != "off":
            screen.configured_columns = int(width)

    def set_array_rendering(self, is_enabled: bool) -> None:
        self._undo_arrays.close()
        if is_enabled and self._shell.display_formatter:
            formatter = self._shell.display_formatter.formatters["text/html"]
            for array_class in _ARRAY_CLASSES:
                if previous := formatter.for_type(array_class, _render_array_html):
                    self._undo_arrays.callback(formatter.for_type, array_class, previous)
                self._undo_arrays.callback(formatter.pop, array_class, None)


def resolve_typed_path(text: str) -> str:
    """Return `text` if that path exists, else `text` expanded and unquoted as a shell would."""
    # A final semicolon suppresses a cell's output, and word processors curl pasted quotes.
    candidates = [text, re.sub(r"^[“\u2018](.*)[”\u2019]$", r'"\1"', text.removesuffix(";"))]
    candidates.append(os.path.expandvars(candidates[-1]))
    with suppress(ValueError):
        tokens = shlex.split(candidates[-1], comments=bool(re.search(r"\s#", text)))
        if tokens:
            candidates.append(" ".join(tokens))
    # A name copied from macOS can have decomposed accents, or the file can.
    forms = [unicodedata.normalize(form, path) for path in candidates for form in ("NFC", "NFD")]
    existing_paths = (path for path in candidates + forms if os.path.exists(expand_user_path(path)))  # noqa: PTH110
    return next(existing_paths, candidates[-1])


def _set_numpy_linewidth(_: object = None) -> None:
    """Set NumPy's linewidth. It is context-local, so a comm handler cannot set it for cells."""
    from ..cli_shared import numpy_printoptions_from_screen_info

    options: dict[str, Any] = numpy_printoptions_from_screen_info({"cols": screen.columns})
    np.set_printoptions(**options)


def _render_array_html(array: Any) -> str | None:
    """Return HTML, or None for a subclass with its own semantics, such as units."""
    if isinstance(array, np.ndarray):
        is_plain = type(array) in (np.ndarray, np.ma.MaskedArray, np.memmap, np.matrix)
        if not is_plain or array.dtype.kind not in "biufc":
            return None
    try:
        return wrap_array(array, copy=False)._repr_html_()
    except UsageError:
        return None
