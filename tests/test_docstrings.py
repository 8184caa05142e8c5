"""Every public name has a docstring, and its examples pass."""

import doctest
import inspect

import matplotlib.pyplot as plt
import numpy as np
import pytest

import tensorlog_nb as tl

from .tools import require_program

PUBLIC = [name for name in dir(tl) if not name.startswith("_")]


def get_members(name):
    public_object = getattr(tl, name)
    yield name, public_object
    for member, value in vars(public_object).items() if inspect.isclass(public_object) else ():
        if not member.startswith("_") and (inspect.isfunction(value) or hasattr(value, "fget")):
            yield f"{name}.{member}", value


@pytest.mark.parametrize("name", PUBLIC)
def test_public_name_has_docstring(name):
    public_object = getattr(tl, name)
    is_error = inspect.isclass(public_object) and issubclass(public_object, Exception)
    assert is_error or ">>> " in public_object.__doc__
    assert [title for title, member in get_members(name) if not inspect.getdoc(member)] == []


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.slow
def test_docstring_examples_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, report = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), []
    for title, member in get_members(name):
        text = member.__doc__ or ""
        if "clang-22" in text:
            require_program("clang-22")
        example = doctest.DocTestParser().get_doctest(text, {"tl": tl, "np": np}, title, None, 0)
        runner.run(example, out=report.append)
    plt.close("all")
    assert not report, "".join(report)


def test_log_exposes_only_documented_names():
    manual_text = "".join(
        page.read_text("utf-8") for page in (tl.sample().parents[2] / "docs").glob("*.md")
    )
    public_names = [name for name in dir(tl.load(tl.sample())) if not name.startswith("_")]
    assert [name for name in public_names if f".{name}" not in manual_text] == []
