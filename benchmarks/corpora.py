"""Corpora

Each small log is in its own directory beside an object file, as ml-compiler-opt leaves them. The
NumPy loop is given the paths of the logs, whereas `tl.load` finds them. The system calls are those
that list the directories, identify the logs and read their bytes.

A large corpus consists of hard links to one file of 100 MB. Dask's workers are single-threaded
processes with default settings, and share the cores with the scheduler and the client.
"""

import os
import shutil

import numpy as np
from distributed import Client

import tensorlog_nb as tl

from . import baseline
from .logs import MB
from .measure import (
    format_ms,
    format_peer_time,
    measure_medians,
    measure_peak_megabytes,
    measure_seconds,
    print_table,
)


def run(logs):
    _measure_many_files(logs)
    _measure_large_corpora(logs)
    _measure_dask(logs)
    print_table(
        "Vocabulary",
        ["100 MB of", "`load().vocab()`", "NumPy loop and `np.quantile`"],
        _measure_vocabulary(logs),
    )


def _write_corpus(logs, name, count):
    """Write `count` separate copies of a log of 60 observations."""
    data, root = logs.get_module_bytes(name, 60), logs.temporary_directory / f"{count} small {name}"
    for _ in range(count):
        (directory := root / f"tmp{os.urandom(4).hex()}").mkdir(parents=True)
        (directory / "log").write_bytes(data)
        (directory / "native").write_bytes(b"\x7fELF".ljust(20_000, b"\1"))
    return root


def _measure_many_files(logs):
    def measure_row(name, count):
        paths = list((root := _write_corpus(logs, name, count)).glob("*/log"))
        ours, loop, system_calls = measure_medians(
            lambda: tl.load(root).describe(),
            lambda: sum(len(baseline.read(path)) for path in paths),
            lambda: _run_system_calls(root),
            rounds=5,
        )
        shutil.rmtree(root)
        return (
            f"{count:,} of {name}",
            format_ms(ours),
            format_peer_time(loop, ours),
            format_ms(system_calls),
        )

    columns = ["logs of 60 observations", "open and describe", "NumPy loop, only reading"]
    rows = [measure_row("inline", 3000), measure_row("evict-scored", 3000)]
    print_table("Small logs", [*columns, "the system calls alone"], rows)


def _run_system_calls(root):
    for directory in os.scandir(root):
        for entry in os.scandir(directory.path):
            size, descriptor = entry.stat().st_size, os.open(entry.path, os.O_RDONLY)
            if os.read(descriptor, 4) != b"\x7fELF":
                os.read(descriptor, size)
            os.close(descriptor)


def _link_corpus(logs, name, count):
    """Create `count` links to one file of 100 MB, so that all of them fit in the page cache."""
    if not (directory := logs.temporary_directory / f"{count} of {name}").exists():
        directory.mkdir()
        for number in range(count):
            os.link(logs.write_by_size(name, 100 * MB), directory / str(number))
    return directory


def _measure_large_corpora(logs):
    def measure_row(name):
        small, large = _link_corpus(logs, name, 4), _link_corpus(logs, name, 40)
        (tenth,) = measure_medians(lambda: tl.load(small).describe(), rounds=1)
        ours = measure_seconds(lambda: tl.load(large).describe())
        peak = measure_peak_megabytes(
            f"import tensorlog_nb as tl; tl.load({str(large)!r}).describe()"
        )
        return name, format_ms(ours), f"{format_ms(tenth)} (1/{ours / tenth:.1f})", f"{peak:.0f} MB"

    columns = ["4 GB of", "open and describe", "a tenth of it", "peak memory"]
    print_table("Large logs", columns, map(measure_row, ["evict-scored", "priority"]))


def _measure_dask(logs):
    directories = {name: _link_corpus(logs, name, 10) for name in ("evict-scored", "priority")}

    def measure_cluster(worker_count):
        addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        with Client(n_workers=worker_count, threads_per_worker=1, **addresses) as client:
            calls = (
                lambda directory=directory: tl.load(directory, client=client).describe()
                for directory in directories.values()
            )
            return measure_medians(*calls, rounds=3)

    times = zip(directories, measure_cluster(1), measure_cluster(2), strict=True)
    rows = ((name, format_ms(two), format_peer_time(one, two)) for name, one, two in times)
    print_table("Dask", ["1 GB of", "open and describe on two workers", "on one"], rows)


def _measure_vocabulary(logs):
    for name in "inline", "evict-scored":
        path = logs.write_by_size(name, 100 * MB)
        names = list(tl.load(path)[:1].vocab(2).extents)

        def with_numpy(path=path, names=names):
            columns = baseline.read(path)["features"]
            for values in map(columns.get, names):
                np.quantile(values[np.isfinite(values)], np.linspace(0, 1, 1000))

        ours, theirs = measure_medians(
            lambda path=path: tl.load(path).vocab(), with_numpy, rounds=3
        )
        yield name, format_ms(ours), format_peer_time(theirs, ours)
