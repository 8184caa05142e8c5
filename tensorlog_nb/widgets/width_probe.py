"""Measure how many characters fit across a notebook's outputs."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets
from anywidget import AnyWidget
from comm import get_comm_manager
from IPython import get_ipython
from IPython.display import display
from IPython.paths import get_ipython_dir

from ..render.screen import screen

MEASUREMENT_TIMEOUT_SECONDS = 3
COMM_TARGET = "tensorlog_nb.width"


class WidthScript(AnyWidget):
    _esm = Path(__file__).with_name("width_probe.js").read_text(encoding="utf-8")


class WidthProbe:
    """Keeps `screen.measured_columns` equal to the page's width, and displays that width."""

    def __init__(self) -> None:
        self._is_measured = threading.Event()
        self._cache_path = Path(get_ipython_dir(), "tensorlog_nb-columns")
        # The last measurement of any notebook applies until this page reports its own.
        with suppress(OSError, ValueError):
            screen.measured_columns = screen.measured_columns or int(self._cache_path.read_bytes())
        self._label = ipywidgets.Label("Measuring the page…")
        self._script = WidthScript()
        get_comm_manager().register_target(COMM_TARGET, self._handle_early_measurement)
        self._script.on_msg(self._handle_measurement)
        self._box = ipywidgets.VBox([self._label, self._script])
        self._columns_in_use: int | None = None

    def display_and_measure(self) -> None:
        """Display the probe, and wait briefly for the width if the cell was run from a page."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        text = "Text follows the width of this output."
        display({"application/vnd.jupyter.widget-view+json": view, "text/plain": text}, raw=True)
        if "cellId" in get_ipython().parent_header.get("metadata", {}):
            self._is_measured.wait(MEASUREMENT_TIMEOUT_SECONDS)
        self._columns_in_use = screen.columns
        self._label.value = f"Text is {screen.columns} columns wide."

    def close(self) -> None:
        self._is_measured.set()
        for widget in self._box, self._label, self._script:
            widget.close()

    def _handle_early_measurement(self, comm: Any, message: dict[str, Any]) -> None:
        """Apply the first measurement, which arrives on a subshell's thread while cells run."""
        comm.close()
        if not self._is_measured.is_set():
            screen.measured_columns = int(message["content"]["data"]["columns"])
            self._is_measured.set()

    def _handle_measurement(self, _: object, message: dict[str, Any], buffers: object) -> None:
        screen.measured_columns = columns = int(message["columns"])
        self._is_measured.set()
        text = f"Text follows the page: {columns} columns."
        if self._columns_in_use not in (None, columns):
            text += " Rerun cells to reflow earlier output."
        self._label.value = text
        with suppress(OSError):
            self._cache_path.write_bytes(b"%d" % columns)
