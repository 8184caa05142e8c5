"""The main jobs. `run` in this directory repeats them on an installed copy of the package."""

import os
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb import log_reader

from ..logs import get_log_content
from ..tools import get_completions, get_html_text, require_program, run_tensorlog


@pytest.mark.slow
def test_blame_sums_to_size_change_measured_by_llvm_size(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [
        require_program("clang-22"),
        "-Oz",
        "-c",
        tl.sample("kernels.cpp"),
        "-o",
        "kernels.o",
    ]
    default = tl.capture(command, score="size")
    policy_log = tl.capture(command, policy="never", score="size")
    size = subprocess.check_output([require_program("llvm-size-22"), "kernels.o"]).split()[6]
    assert policy_log.describe_contexts().scores.tolist() == [int(size)]
    assert policy_log.blame().total_change == tl.compare(default, policy_log).total_change


def test_saved_policy_runs_on_python_3_14_and_names_that_version_on_later_ones():
    observation = tl.load(tl.sample("inline"))[0]
    if sys.version_info < (3, 15):
        assert tl.load_policy(tl.sample("inliner-policy"))(observation) == 1
    else:
        with pytest.raises(tl.MissingExtraError, match=r"use Python 3\.14"):
            tl.load_policy(tl.sample("inliner-policy"))(observation)


@pytest.mark.parametrize("suffix", [".tfrecord", ".log.gz", ".log.zst", ".parquet", ".npz"])
def test_trace_round_trips_through_each_format(suffix, tmp_path):
    trace = tl.load(tl.sample("evict-trace"))
    trace.save(path := tmp_path / f"saved{suffix}")
    assert get_log_content(tl.load(path)) == get_log_content(trace)
    expected = np.quantile(trace["progress"], np.linspace(0, 1, 10))
    assert trace.vocab(10)["progress"].tolist() == expected.tolist()


def test_log_reader_values_convert_to_arrays():
    _, _, features, _ = next(iter(log_reader.read_stream(str(tl.sample()))))
    assert np.array_equal(np.asarray(features[0]), tl.load(tl.sample())[0]["mask"].array.ravel())


def test_magics_load_query_and_complete(shell):
    log = shell.run_line_magic("load_tensorlog", str(tl.sample()))
    assert "87 NaN" in get_html_text(log) and "Chose" in get_html_text(log[12])
    assert len(shell.run_line_magic("tensorlog", "where score > 600")) == 3
    assert "%tensorlog print liverange_size" in get_completions(shell, "%tensorlog print liver")
    assert len(log.to_pandas()) == 352 and log.plot.scores().has_data()
    plt.close("all")


def test_check_command_reports_line_of_first_nan():
    process = run_tensorlog("check", tl.sample("tfdbg"))
    assert process.returncode == 1 and "line 34" in " ".join(process.stdout.split())


def test_diff_names_clipped_layer():
    reference = {name: np.linspace(-1, 1, 64, dtype=np.float32) for name in ("first", "second")}
    diff = tl.diff(reference, reference | {"second": reference["second"].clip(-0.2, 0.2)})
    assert diff.suspect == "second" and "second" in get_html_text(diff)


@pytest.mark.slow
def test_browser_opens_in_non_utf8_locale():
    code = "import tensorlog_nb as tl; tl.load(tl.sample()).browse()"
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | locale).returncode == 0
