"""The display of a comparison of many runs."""

import pytest

import tensorlog_nb as tl

from ..tools import require_program


@pytest.mark.slow
def test_growth_limit_of_many_runs_is_one_notice(tmp_path):
    source = tl.sample("calculator") / "machine.c"
    command = [require_program("clang-22"), "-Oz", "-c", source, "-o", tmp_path / "machine.o"]
    default, always = (tl.capture(command, policy=p, score="size") for p in ("default", "always"))
    runs = tl.compare({"default": default, "x": always, "y": always, "z": always})
    text = " ".join(repr(runs).split())
    assert text.count("growth limit") == 1 and "in 3 runs. They are x, y, z." in text
    assert "growth limit" in repr(runs["y"])
