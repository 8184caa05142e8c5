"""Checkpoints that two processes wrote."""

import shutil

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tensorlog_nb as tl

from ...tools import run_two_ranks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    run_two_ranks(f"{__package__}.save_ranks", directory)
    return directory


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_checkpoint_equals_the_one_that_pytorch_assembles(directory, tmp_path):
    dcp_to_torch_save(directory / "checkpoint", tmp_path / "assembled.pt")
    expected, log = torch.load(tmp_path / "assembled.pt"), tl.load(directory / "checkpoint")
    assert log[0]["columns"].tolist() == torch.arange(15).reshape(3, 5).tolist()
    assert log[0]["model.0.weight"].tolist() == expected["model"]["0.weight"].tolist()
    diff = tl.diff(tmp_path / "assembled.pt", log, atol=0, rtol=0)
    assert diff.matches and {"epoch", "optimizer.state.1.bias.exp_avg"} <= set(diff)


def test_missing_file_of_one_rank_is_a_problem(directory, tmp_path):
    copy = shutil.copytree(directory / "checkpoint", tmp_path / "copy")
    (copy / "__1_0.distcp").unlink()
    with pytest.warns(tl.TensorLogWarning, match="__1_0.distcp is missing"):
        log = tl.load(copy)
    assert log.problems and "columns" not in log.features


def test_shard_of_one_rank_does_not_match_as_the_whole_tensor(directory):
    whole, log = tl.load(directory / "checkpoint")[0], tl.load(directory / "rank1.pt")
    assert log[0]["0.weight"].tolist() == whole["model.0.weight"].tolist()[3:]
    assert tl.diff(log, log).skipped
