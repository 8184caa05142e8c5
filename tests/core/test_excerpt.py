"""A worker with only an excerpt of the log index computes the same results."""

import pickle

import cloudpickle
import numpy as np
import pytest

import tensorlog_nb as tl
from tensorlog_nb.core.view import get_view
from tensorlog_nb.runtime.executor import Executor

from ..logs import encode_log


class PicklingExecutor(Executor):
    """Pickles each task as Dask would, and notes its size."""

    def map(self, label, function, items, merge=None):
        function = cloudpickle.dumps(function)
        for item in map(cloudpickle.dumps, items):
            self.client.append(len(function) + len(item))
            yield pickle.loads(function)(pickle.loads(item))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    for number in range(12):
        contexts = [(f"function_{number}_{index}", index % 3) for index in range(600)]
        columns = {
            "li_size": np.arange(600) + number,
            "stage": [1] * 600,
            "weight": np.ones((600, 250)),
        }
        (directory / str(number)).write_bytes(
            encode_log(columns, scores=range(600), contexts=contexts)
        )
    return tl.load(directory)


@pytest.mark.parametrize("selection", [slice(None), slice(700, None, 7), slice(None, None, -5)])
def test_results_equal_those_of_whole_index(corpus, selection, monkeypatch):
    monkeypatch.setattr("tensorlog_nb.core.view.CHUNK_BYTES", 1)

    def run_analyses(log):
        matches = log.where('"_7_" in context or file == "3" and li_size > index / 4')
        return (
            get_view(matches).rows.tolist(),
            log.describe_contexts().to_records(),
            repr(log.check()),
        )

    log = corpus[selection]
    assert run_analyses(
        get_view(log).with_access(executor=PicklingExecutor([])).to_log()
    ) == run_analyses(log)


def test_task_contains_only_its_excerpt(corpus):
    remote_log = get_view(corpus).with_access(executor=PicklingExecutor(sizes := [])).to_log()
    assert len(remote_log.where("li_size > 600")) == 55
    assert max(sizes) < len(pickle.dumps(corpus)) / 2
