from pathlib import Path

from tests.tools import require_program

PROGRAMS = {"capture.ipynb": ["clang-22"], "explain.ipynb": ["clang-22", "llvm-size-22"]}
PROGRAMS["improve.ipynb"] = ["clang-22"]


def pytest_configure(config):
    """In `addopts`, the path would hold only when pytest runs in the repository's root."""
    config.option.nbval_sanitize_with = str(Path(__file__).with_name("nbval.cfg"))


def pytest_runtest_setup(item):
    for name in PROGRAMS.get(item.path.name, []):
        require_program(name)
