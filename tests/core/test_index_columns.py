"""Every analysis uses one order for "first": by step across ranks, whatever the log's sorting."""

import numpy as np

import tensorlog_nb as tl


def write_ranks(directory, fault_steps, fault):
    """Return the log of one file per rank. `fault` replaces `x`, and the score is omitted."""
    directory.mkdir()
    for rank, fault_step in enumerate(fault_steps):
        with tl.Writer(directory / f"train.rank{rank}.log") as writer:
            for step in range(6):
                x, score = (fault, None) if step == fault_step else (0.0, 1.0)
                writer.observe({"step": step, "rank": rank, "x": x}, score=score)
    return tl.load(directory)


def test_findings_name_earliest_step_of_any_rank_in_any_sorting(tmp_path):
    log = write_ranks(tmp_path / "run", [4, 2], np.nan)
    for view, position in (log, 8), (log[::-1], 3), (log.sort("step", descending=True), 7):
        assert (view[position]["step"].item(), view[position]["rank"].item()) == (2, 1)
        explanations = {finding.kind: finding.explanation for finding in view.check()}
        assert f"observation {position} (step 2 on rank 1" in explanations["nan"]
        assert explanations["missing-outcome"] == f"The first is observation {position}."


def test_first_illegal_action_is_independent_of_sorting():
    log = tl.load(tl.sample())[:4].with_column("choice", [-1, -1, -1, -1])
    findings = log.with_roles(action="choice")[::-1].check()
    (finding,) = (finding for finding in findings if finding.kind == "illegal-action")
    assert finding.explanation.endswith("The first is in observation 3.")


def test_first_divergence_is_earliest_step_of_any_rank(tmp_path):
    a = write_ranks(tmp_path / "a", [None, None], 0.0)
    divergence = tl.compare(a, write_ranks(tmp_path / "b", [4, 2], 1.0)).divergence
    assert (divergence.step, divergence.a["rank"].item(), divergence.features) == (2, 1, ["x"])
    assert tl.compare(a, a).divergence is None
