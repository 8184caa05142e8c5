"""A real JupyterLab on loopback, driven by Playwright, for the tests and benchmarks."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import sync_playwright

from .relay import start_relay

DISABLED_FEATURES = ["background-networking", "component-update", "sync", "quic"]
TIMEOUT_MS = 120_000
LAB_IS_IDLE = (
    "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
    " && !document.querySelector('#jupyterlab-splash')"
)
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    # By default, a completion that takes the kernel over a second is dropped.
    "@jupyterlab/completer-extension/manager": {"providerTimeout": TIMEOUT_MS},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


def find_chromium():
    return os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def start_server(directory):
    """Yield the URL and token of a JupyterLab server."""
    config_directory = Path(directory, ".jupyter")
    for name, settings in SETTINGS.items():
        path = config_directory / "lab/user-settings" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings), encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    options = [f"--port={port}", "--ip=127.0.0.1", "--no-browser", "--allow-root"]
    options += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
    directory_variables = {
        name: str(config_directory)
        for name in ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    }
    with (
        (config_directory / "server.log").open("wb") as log,
        subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=directory,
            env=os.environ | directory_variables | {"JUPYTER_TOKEN": token},
            stdout=log,
            stderr=log,
        ) as server,
    ):
        try:
            wait_until(lambda: _is_listening(port))
            yield f"http://127.0.0.1:{port}", token
        finally:
            server.terminate()


@contextmanager
def start_lab(directory):
    with start_server(directory) as (url, token), sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_chromium(),
            args=[f"--disable-{feature}" for feature in DISABLED_FEATURES],
        )
        yield Lab(Path(directory), url, token, browser)


def write_notebook(directory, cells):
    name = f"{secrets.token_hex(4)}.ipynb"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, directory / name)
    return name


def wait_until(predicate):
    """Poll `predicate` until it returns a true value, and return that value."""
    deadline = time.monotonic() + TIMEOUT_MS / 1000
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate} was false for {TIMEOUT_MS} ms")
        time.sleep(0.1)
    return value


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Lab:
    def __init__(self, directory, url, token, browser):
        self.directory, self._url, self._token, self._browser = directory, url, token, browser
        self._contexts = {}

    @contextmanager
    def delay_traffic(self, max_delay_seconds):
        """Yield a `Lab` that reaches the same server through a delaying relay."""
        with start_relay(urlsplit(self._url).port, max_delay_seconds) as port:
            lab = Lab(self.directory, f"http://127.0.0.1:{port}", self._token, self._browser)
            try:
                yield lab
            finally:
                for context in lab._contexts.values():
                    context.close()

    def write_notebook(self, cells):
        return write_notebook(self.directory, cells)

    def make_untrusted_copy(self, name):
        """Return the name of a copy whose signature does not match, so it opens untrusted."""
        notebook = nbformat.read(self.directory / name, 4)
        notebook.metadata.is_modified = True
        nbformat.write(notebook, self.directory / f"untrusted-{name}")
        return f"untrusted-{name}"

    @contextmanager
    def open_notebook(
        self, name, *, width=1280, height=900, theme="light", scale=1, blocked_url=None
    ):
        # Pages share a context, whose HTTP and code caches make JupyterLab load much faster.
        if scale not in self._contexts:
            self._contexts[scale] = self._browser.new_context(device_scale_factor=scale)
        page = self._contexts[scale].new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=theme)
        if blocked_url:
            page.route(blocked_url, lambda route: route.abort())
        try:
            notebook = Notebook(page, name)
            notebook.open(self._url, self._token)
            try:
                yield notebook
            finally:
                notebook.shut_down()
        finally:
            page.close()

    @contextmanager
    def run_cells(self, *cells, **options):
        with self.open_notebook(self.write_notebook(cells), **options) as notebook:
            notebook.run_all()
            yield notebook


class Notebook:
    def __init__(self, page, name):
        self.page, self.name = page, name

    def open(self, url, token):
        self.page.goto(f"{url}/doc/tree/{self.name}?reset&token={token}", timeout=TIMEOUT_MS)
        self.wait_until_idle()
        self.execute_command("application:toggle-left-area", only_if_toggled=True)

    def wait_until_idle(self):
        self.page.wait_for_function(LAB_IS_IDLE, timeout=TIMEOUT_MS)

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_until_idle()

    def restart_kernel(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def shut_down(self):
        self.page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")

    def execute_command(self, name, only_if_toggled=False):
        self.page.evaluate(
            """async ([name, onlyIfToggled, timeoutMs]) => {
                if (onlyIfToggled && !jupyterapp.commands.isToggled(name)) return;
                const timeout = new Promise((_, reject) => {
                    setTimeout(reject, timeoutMs, `${name} timed out`);
                });
                await Promise.race([jupyterapp.commands.execute(name), timeout]);
            }""",
            [name, only_if_toggled, TIMEOUT_MS],
        )

    def run_all(self):
        self.execute_command("notebook:run-all-cells")

    def start_cell(self, cell_index):
        self.page.evaluate(
            """cellIndex => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = cellIndex;
                window.running = jupyterapp.commands.execute('notebook:run-cell');
            }""",
            cell_index,
        )

    def run_cell(self, cell_index):
        self.start_cell(cell_index)
        self.page.evaluate("window.running")

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def get_output(self, cell_index):
        return self.page.locator(".jp-CodeCell").nth(cell_index).locator(".jp-Cell-outputArea")

    def evaluate(self, code):
        """Run `code` in the notebook's kernel, and return what it prints."""
        return self.page.evaluate(
            """async code => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                const request = kernel.requestExecute({code, store_history: false});
                let text = '';
                request.onIOPub = ({content}) => { text += content.text ?? content.evalue ?? ''; };
                await request.done;
                return text.trim();
            }""",
            code,
        )
