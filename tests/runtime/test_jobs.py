"""Jobs run concurrently, on threads or a cluster, and cancelling them kills their subprocesses."""

import os
import signal
import subprocess
import threading
import time
from functools import partial

import pytest

import tensorlog_nb as tl
from tensorlog_nb.runtime.jobs import register_cancel_callback, run_jobs

from .test_cluster import client  # noqa: F401 (a fixture)


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def executor_options(request):
    return {"jobs": 2} | (
        {"client": request.getfixturevalue("client")} if request.param == "cluster" else {}
    )


def test_results_are_ordered_and_reported_to_callback(executor_options):
    reported_results = {}
    results = run_jobs(
        "", abs, range(0, -9, -1), on_result=reported_results.__setitem__, **executor_options
    )
    assert results == list(range(9)) and reported_results == {
        -number: number for number in range(9)
    }


def test_interrupt_kills_every_subprocess(executor_options, tmp_path, interruptible):
    def sleep(directory, _):
        with subprocess.Popen(["sleep", "600"]) as process, register_cancel_callback(process.kill):
            (directory / str(process.pid)).touch()
            process.wait()

    def interrupt():
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_jobs("", partial(sleep, tmp_path), range(50), **executor_options)
    started_names = [path.name for path in tmp_path.iterdir()]
    assert len(started_names) == 2
    for pid in started_names:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_jobs_can_nest_and_propagate_errors(executor_options):
    assert run_jobs("", partial(run_jobs, "", abs), [[-1, 2], []], **executor_options) == [
        [1, 2],
        [],
    ]
    with pytest.raises(ValueError, match="one"):
        run_jobs("", int, ["1", "one"], **executor_options)


def test_job_count_must_be_positive():
    with pytest.raises(tl.TensorLogError, match="positive integer"):
        run_jobs("", abs, [1], jobs=0)
