"""A real Dask cluster of separate processes returns the same results as local threads."""

import gzip
import io
import os
import pickle
import shutil
import signal
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from matplotlib import pyplot

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view
from tensorlog_nb.stats.timeline import compute_timeline
from tensorlog_nb.storage import content as sources

from ..formats.test_corpus import write_files
from ..logs import DUMPS, get_log_path, load_without_warnings, make_log, repeat_log_bytes


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    small_data = get_log_path("evict-scored").read_bytes()
    files = {
        f"small/{index}": get_log_path("evict-scored").read_bytes()[: 400_000 + index]
        for index in range(3)
    }
    files |= {
        "large": repeat_log_bytes("evict-scored", 40 << 20),
        "packed": gzip.compress(small_data, 1),
    }
    return write_files(tmp_path_factory.mktemp("corpus"), files)


def load_on_cluster(client, source):
    with pytest.warns(tl.TensorLogWarning):
        return tl.load(source, client=client)


def render_pixels(axes):
    axes.figure.savefig(pixels := io.BytesIO(), format="raw")
    pyplot.close(axes.figure)
    return pixels.getvalue()


def run_analyses(log):
    return [
        log.problems,
        log.describe().to_records(),
        log.check().to_records(),
        get_view(log.where('any(isnan(use_def_density)) or "packed" in file')).rows.tolist(),
        log.describe_contexts().to_records(),
        log.rank_features().to_records(),
        log.vocab(50).to_records(),
        compute_timeline(get_view(log), "progress", 50).highs.tolist(),
        render_pixels(log.plot.hist("liverange_size", by="action")),
        repr(log),
    ]


@pytest.mark.slow
def test_workers_read_the_files_and_match_local_results(client, corpus, monkeypatch):
    local = run_analyses(load_without_warnings(corpus))
    monkeypatch.setattr(sources, "_read_file", lambda *_: pytest.fail("read by the client"))
    assert run_analyses(load_on_cluster(client, corpus)) == local


def test_pickled_log_contains_no_tensor_data(corpus):
    assert len(pickle.dumps(load_without_warnings(corpus))) < 100_000


def test_workers_read_other_formats(client, tmp_path):
    for name in "bridge", "evict-trace":
        shutil.copy(tl.sample(name), tmp_path)
    shutil.copytree(DUMPS["eager"], tmp_path / "dump")
    local, remote = tl.load(tmp_path), tl.load(tmp_path, client=client)
    assert remote.describe().to_records() == local.describe().to_records()
    with pytest.raises(tl.TensorLogError, match="cannot read a stream"):
        tl.load(io.BytesIO(get_log_path("inline").read_bytes()), client=client)


def test_killed_worker_does_not_change_result(client, corpus, tmp_path):
    log = load_on_cluster(client, corpus)
    expected = load_without_warnings(corpus).describe().to_records()
    kill_marker = tmp_path / "died"

    def install_failure():
        read, count = sources._read_file, iter(range(10**9))

        def read_or_exit(*arguments):
            if next(count) == 2:
                with suppress(FileExistsError):
                    kill_marker.mkdir()
                    os.kill(os.getpid(), signal.SIGKILL)
            return read(*arguments)

        sources._read_file = read_or_exit

    client.run(install_failure)
    assert log.describe().to_records() == expected and kill_marker.exists()
    client.wait_for_workers(2)


def test_worker_error_keeps_its_type(client, tmp_path):
    (tmp_path / "log").write_bytes(get_log_path("inline").read_bytes())
    log = tl.load(tmp_path / "log", client=client)
    (tmp_path / "log").write_bytes(b"")
    with pytest.raises(tl.LogChangedError, match="load it again"):
        log.describe()


def test_workers_write_partitions(client, corpus, tmp_path):
    log = load_on_cluster(client, corpus)
    log.save(tmp_path / "table", partition="file")
    counts = pd.read_parquet(tmp_path / "table", columns=["file"])["file"].value_counts()
    assert counts.to_dict() == dict(zip(log.files.names, log.files.lengths, strict=True))


@pytest.mark.slow
def test_dask_frame_is_lazy_and_equals_pandas_frame(client, corpus, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.formats.tables.frames.PARTITION_BYTES", 8 << 20)
    log = load_without_warnings(corpus)
    lazy, eager = log.to_dask(), log.to_pandas()
    frame = lazy.compute(scheduler=client)
    assert lazy.npartitions > 3 and frame.index.equals(eager.index)
    assert np.array_equal(np.stack(frame["mask"]), log["mask"])
    for name in "file", "context", "id", "progress", "score":
        assert frame[name].tolist() == eager[name].tolist()
    assert lazy.groupby("file", observed=True).size().compute(scheduler=client)["packed"] == 352


def test_partitions_share_dtypes_and_preserve_int64(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.formats.tables.frames.PARTITION_BYTES", 1)
    make_log({"big": np.full((1, 1), 2**63 - 1), "pad": np.zeros((1, 99_999))}).save(tmp_path / "a")
    make_log({"other": [1.5]}).save(tmp_path / "b")
    lazy = tl.load(tmp_path).to_dask()
    assert lazy.npartitions == 2 and lazy["big"].compute().tolist() == [2**63 - 1, pd.NA]


def test_workers_resolve_relative_paths(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DUMPS["eager"], "dump")
    with tl.Writer("written") as writer:
        writer.observe({"x": 1})
    log = tl.load(".", client=client)
    assert log.files.lengths.all() and log[-1].location.path.endswith("test_cluster.py")


def test_closed_client_raises_usage_error(client):
    with Client(client.scheduler.address, set_as_default=False) as temporary_client:
        log = tl.load(tl.sample(), client=temporary_client)
    with pytest.raises(tl.TensorLogError, match="client is closed"):
        log.describe()
