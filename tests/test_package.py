"""The project as a whole: its layers, what it imports, and its wheel."""

import ast
import importlib
import subprocess
import sys
import zipfile
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tensorlog_nb as tl
from tensorlog_nb.arrays.result import Displayable
from tensorlog_nb.render.dispatch import find_renderer

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "tensorlog_nb"
LAYERS = ["text_formatting", "demangling", "redaction", "frontend", "errors", "runtime", "arrays"]
LAYERS += ["core", "storage", "formats", "io", "stats", "query", "provenance", "inference"]
LAYERS += ["analysis", "recording", "compiler", "armnn", "log_reader", "render", "widgets", "api"]
LAYERS += ["cli_shared", "source_utils", "__init__", "cli", "command_parser"]
SOURCES = sorted(PACKAGE.rglob("*.py"))
USERS_CODE = """
from typing import assert_type
import tensorlog_nb as tl

log = tl.load(tl.sample())
log["mask"].shape, log[(log["mask"] > 0).any(axis=(1, 2))], log[0]["score"]
assert_type(tl.compare(log, log).a.describe(), tl.Description)
assert_type(log.check().serious[0].observations.contexts[0], tl.Log)
assert_type(log.metadata.scoring, tl.Scoring | None)
log.log_index  # type: ignore[attr-defined]
"""


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = set(map(get_module_name, SOURCES))


def iter_imports(path, text=None):
    """Yield the package modules that a file imports, including for annotations."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    pending_nodes = [ast.parse(text or path.read_bytes())]
    while pending_nodes:
        node = pending_nodes.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names = (f"{base}.{alias.name}" for alias in node.names)
            yield from {name if name in MODULES else base for name in names} & MODULES
        elif not is_exempt(node):
            pending_nodes += ast.iter_child_nodes(node)


def is_exempt(node):
    """Return whether `node` is an entry point of IPython or `python -m`."""
    if isinstance(node, ast.If):
        return ast.unparse(node.test) == "__name__ == '__main__'"
    return isinstance(node, ast.FunctionDef) and node.name.endswith("load_ipython_extension")


def get_layer(module):
    return LAYERS.index([*module.split("."), "__init__"][1])


def find_upward_imports(path, text=None):
    return [
        target
        for target in iter_imports(path, text)
        if get_layer(target) > get_layer(get_module_name(path))
    ]


def run_python(code, **options):
    return subprocess.check_output([sys.executable, "-c", code], text=True, **options)


def test_imports_point_one_way():
    assert {
        get_module_name(path): targets for path in SOURCES if (targets := find_upward_imports(path))
    } == {}


@pytest.mark.parametrize(
    "line",
    [
        "import tensorlog_nb.api.log",
        "from tensorlog_nb.api import log",
        "def f(): from ..api.log import Log",
        "if TYPE_CHECKING: from ..api.log import Log",
    ],
)
def test_every_form_of_upward_import_is_detected(line):
    assert find_upward_imports(PACKAGE / "core" / "view.py", line) == ["tensorlog_nb.api.log"]


def test_there_is_no_import_cycle():
    graph = {get_module_name(path): set(iter_imports(path)) for path in SOURCES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_class_names_are_unique():
    # log_reader repeats the name TensorSpec, because it has the API of LLVM's module.
    counts = Counter(
        node.name
        for path in SOURCES
        if path.name != "log_reader.py"
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_only_core_formats_and_io_access_log_index():
    offenders = [
        f"{get_module_name(path)}:{node.lineno}"
        for path in SOURCES
        if path.relative_to(PACKAGE).parts[0] not in ("core", "formats", "io")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr == "log_index"
    ]
    assert offenders == []


def test_every_result_type_has_renderer():
    importlib.import_module("tensorlog_nb.render.renderers")
    public_types = (getattr(tl, name) for name in dir(tl))
    result_types = [t for t in public_types if isinstance(t, type) and issubclass(t, Displayable)]
    assert [t for t in result_types if find_renderer(t) is None] == [tl.Log]


def test_every_text_file_access_specifies_encoding():
    """Ruff checks this only where it can tell that a path is one."""
    required_counts = {"read_text": 1, "write_text": 2}
    call_sites = [
        f"{path.name}:{node.lineno}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and len(node.args) + len(node.keywords)
        < required_counts.get(getattr(node.func, "attr", ""), 0)
    ]
    assert call_sites == []


@pytest.mark.slow
def test_user_code_passes_mypy(tmp_path):
    (tmp_path / "user.py").write_text(USERS_CODE)
    options = ["--strict", "--follow-imports=silent", "--cache-dir", ROOT / ".mypy_cache"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "user.py"],
        capture_output=True,
        text=True,
        cwd=ROOT,
    )
    assert process.returncode == 0, process.stdout


def test_executable_starts_without_importing_every_renderer():
    modules = run_python("import sys, tensorlog_nb.cli.shell; print(*sys.modules)").split()
    assert not {"tensorlog_nb.render.renderers", "yaml", "pygments"} & set(modules)


def test_loading_imports_no_heavy_library():
    code = "import sys, tensorlog_nb as tl; repr(tl.load(tl.sample())); print(*sys.modules)"
    heavy_libraries = {
        "IPython",
        "matplotlib",
        "ipywidgets",
        "anywidget",
        "pandas",
        "pyarrow",
        "PIL",
    }
    assert not heavy_libraries & set(run_python(code).split())


@pytest.mark.slow
def test_wheel_works_outside_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        sources = [path for path in PACKAGE.rglob("*.*") if "__pycache__" not in path.parts]
        assert {path.relative_to(ROOT).as_posix() for path in sources} <= set(wheel.namelist())
    code = "import tensorlog_nb as tl; print(tl.__file__, tl.load(tl.sample())._repr_html_())"
    output = run_python(code, cwd=tmp_path)
    assert output.startswith(str(tmp_path)) and "font-size" in output
