import signal

import pytest
from hypothesis import settings
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from .lab import find_chromium, start_lab
from .tools import report_missing_dependency

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fixed_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def interruptible():
    """A job that a script starts in the background ignores SIGINT."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A real IPython shell in an empty directory, with the extension loaded."""
    monkeypatch.chdir(tmp_path)
    config = Config(HistoryManager={"enabled": False}, IPCompleter={"use_jedi": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path / ".ipython"))
    shell.reset()
    # A reset removes what multiprocessing looks for in the main module.
    shell.user_module.__spec__ = None
    shell.run_line_magic("load_ext", "tensorlog_nb")
    yield shell
    shell.run_line_magic("unload_ext", "tensorlog_nb")


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    if not find_chromium():
        report_missing_dependency("Chromium is not on PATH, and CHROMIUM does not name it")
    with start_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab
