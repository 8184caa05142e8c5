"""Recursive globs follow symbolic links, and terminate on loops."""

import glob
from pathlib import Path

import pytest

from tensorlog_nb.storage.discovery import find_files


@pytest.fixture(autouse=True)
def _tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "runs/a.log", "runs/x/b.log", "runs/x/y/c.log", "runs/.hidden/d.log", "other/e.log":
        (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"data")


def find_paths(pattern):
    return [file.path for file in find_files([pattern], ".trail")[0]]


@pytest.mark.parametrize(
    "pattern", ["**/*.log", "runs/**", "r*/**/y/*", "**/x/**/*.log", "*/*.log"]
)
def test_glob_matches_standard_library_without_links(pattern):
    expected = {path for path in glob.glob(pattern, recursive=True) if Path(path).is_file()}  # noqa: PTH207
    assert sorted(find_paths(pattern)) == sorted(expected)


def test_recursive_glob_visits_each_directory_once():
    links = {"latest": ".", "best": ".", "up": "..", "alias": "x", "x/back": "..", "z": "../other"}
    for name, target in links.items():
        Path("runs", name).symlink_to(target)
    Path("other/again").symlink_to("../runs")
    expected = ["runs/a.log", "runs/x/b.log", "runs/x/y/c.log", "runs/z/e.log"]
    assert find_paths("runs/**/*.log") == expected
