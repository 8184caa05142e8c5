"""The findings and the overview of watched training runs."""

import json
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import tensorlog_nb as tl
from tensorlog_nb.analysis.checks.loss_spikes import flag_spikes
from tensorlog_nb.core.index_columns import read_index_columns
from tensorlog_nb.core.metadata import ModuleDetails
from tensorlog_nb.core.view import get_view
from tensorlog_nb.render.colormap import BLANK, NAN
from tensorlog_nb.render.display import render_elements
from tensorlog_nb.render.elements import HeatMap
from tensorlog_nb.render.results.layer_groups import group_repeated_blocks
from tensorlog_nb.stats.layers import STATISTIC_SUFFIXES

from ..tools import run_tensorlog


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def create_mlp():
    layers = OrderedDict(fc1=nn.Linear(8, 16), act1=nn.ReLU(), fc2=nn.Linear(16, 16))
    return nn.Sequential(OrderedDict(**layers, act2=nn.ReLU(), head=nn.Linear(16, 1)))


def train(model, step_count, before_step=lambda step: None, learning_rate=0.02, **options):
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    with tl.watch(model, "train.log", **options) as watcher:
        for step in range(step_count):
            with torch.no_grad():
                before_step(step)
            batch = torch.randn(64, 8)
            optimizer.zero_grad()
            (model(batch) - batch[:, :1]).square().mean().backward()
            optimizer.step()
    return watcher.log


def check_by_kind(log):
    return {finding.kind: finding for finding in log.check()}


def test_stable_run_has_no_findings():
    findings = train(create_mlp(), 120).check()
    assert not list(findings) and not findings.skipped and "Nothing serious" in repr(findings)


@pytest.mark.parametrize("interval", [1, 10])
def test_loss_spike_names_first_changed_layer(interval):
    model = create_mlp()
    log = train(
        model, 90, lambda step: step == 70 and model.fc2.weight.mul_(30), 0.01, interval=interval
    )
    log.save("copy.log.gz")
    for variant in log, log[::-1], tl.load("copy.log.gz"):
        spike = check_by_kind(variant)["loss-spike"]
        assert spike.title == "The loss spikes in step 70" and spike.title in repr(variant)
        assert "The first to change was fc2," in spike.explanation


def test_noisy_losses_have_no_spike():
    rng, steps = np.random.default_rng(0), np.arange(5000)
    pretraining = 2.5 + 8 * np.exp(-steps / 200) + rng.normal(0, 0.1, len(steps))
    is_hard_batch = rng.random(len(steps)) < 0.01
    fine_tuning = 0.7 * np.exp(-steps / 100) + np.where(is_hard_batch, 1.5, 0.002)
    for losses in pretraining, fine_tuning, rng.normal(0, 1, len(steps)):
        assert not flag_spikes(losses)[0].any()
    pretraining[3000:3020] += 1.5
    assert np.flatnonzero(flag_spikes(pretraining)[0])[0] == 3000


def test_dead_layer_is_reported_from_its_first_step():
    model = create_mlp()
    findings = check_by_kind(train(model, 12, lambda step: step == 4 and model.fc1.bias.fill_(-99)))
    assert list(findings) == ["dead-layer"] and findings["dead-layer"].title == "Dead layer: act1"
    assert "from step 4 on" in findings["dead-layer"].explanation


def test_zero_initialized_layer_is_not_dead():
    model = create_mlp()
    nn.init.zeros_(model.head.weight), nn.init.zeros_(model.head.bias)
    assert not list(train(model, 1).check()) and not list(train(model, 8).check())


def test_gradients_vanish_in_deep_sigmoid_network():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(14))
    findings = check_by_kind(train(nn.Sequential(*blocks, nn.Linear(8, 1)), 6))
    assert list(findings) == ["vanishing-gradients"]
    assert findings["vanishing-gradients"].features[0] == "0.0.weight.grad.rms"


def test_gradients_explode_before_first_nan():
    findings = check_by_kind(train(nn.Linear(8, 1), 12, learning_rate=2))
    assert not any(finding.serious for finding in findings.values())
    assert findings["exploding-gradients"].title.startswith("Gradients explode in step")


@pytest.mark.parametrize(
    ("value", "dtype", "is_reported"),
    [
        (40_000, torch.float16, True),
        (-40_000, torch.float16, True),
        (-65_504, torch.float16, False),
        (40_000, torch.bfloat16, False),
    ],
)
def test_float16_near_overflow_is_reported(value, dtype, is_reported):
    with tl.watch(model := nn.Identity(), "train.log") as watcher:
        model(torch.tensor([1, value], dtype=dtype))
    assert list(check_by_kind(watcher.log)) == ["float16-range"] * is_reported


@pytest.mark.parametrize(("step_count", "severity"), [(4, "warning"), (16, "info")])
def test_grad_scaler_calibration_is_not_an_error(step_count, severity):
    model, scaler = create_mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**26)
    optimizer, skipped_count = torch.optim.SGD(model.parameters(), 0.01), 0
    with tl.watch(model, "train.log") as watcher:
        for _ in range(step_count):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = model(torch.randn(4, 8)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scale = scaler.get_scale()
            scaler.update()
            skipped_count += scaler.get_scale() < scale
    (finding,) = watcher.log.check()
    assert (finding.kind, finding.severity) == ("loss-scale", severity)
    assert len(finding.observations) == skipped_count


def test_skipped_tensor_is_in_display_json_and_exit_status():
    model = nn.Identity()
    with tl.watch(model, "train.log") as watcher:
        model(torch.ones(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    findings = watcher.log.check()
    assert "Identity" in [entry.name for entry in findings.skipped]
    assert "Not fully checked" in repr(findings) and "Nothing serious" not in repr(findings)
    process = run_tensorlog("check", "train.log", "--json")
    assert process.returncode == 4 and json.loads(process.stdout)[0]["kind"] == "skipped"


def test_saved_selection_keeps_skipped_tensors():
    model = nn.Identity()
    with tl.watch(model, "train.log") as watcher:
        for _ in range(3):
            model(torch.ones(8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    watcher.log[1:].save("later.log")
    assert tl.load("later.log").check().skipped == watcher.log.check().skipped != []


def test_finding_for_nan_parameter_calls_kept_batch_inputs():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].weight.data[0, 0] = torch.nan
    with tl.watch(model, "train.log") as watcher:
        model(torch.ones(1, 2))
    assert 'has the inputs, as "Sequential.input.0"' in watcher.log.check()[0].explanation


def write_rank(path, rank, steps, nan_steps_by_name):
    with tl.Writer(path) as writer:
        for step in steps:
            values = {n: np.nan if step >= first else 1.0 for n, first in nan_steps_by_name.items()}
            writer.observe({"step": step, "rank": rank, **values})


def test_one_path_loads_ranks_and_orders_them_by_step():
    write_rank("train.rank0.log", 0, range(6), {"output": 4, "gradient": 3})
    write_rank("train.rank1.log", 1, range(6), {"output": 3, "gradient": 3})
    write_rank("train.rank1.log.bak", 1, range(6), {"output": 0, "gradient": 0})
    tl.load("train.log").save("all.parquet")
    for log in tl.load("train.log"), tl.load("train.*"), tl.load("all.parquet"):
        (finding,) = log.check().serious
        assert len(log) == 12 and finding.title == "The first NaN is in output"
        assert "step 3 on rank 1" in finding.explanation


def test_repeated_steps_stay_in_chronological_order():
    for rank in range(2):
        write_rank(f"train.rank{rank}.log", rank, [0, 1, 1, 2, 1, 2], {})
    ordinals = read_index_columns(get_view(tl.load("train.log"))).step_ordinals
    assert ordinals.tolist() == [0, 1, 1, 2, 3, 4] * 2


def test_missing_rank_is_skipped_data():
    view = get_view(train(create_mlp(), 2))
    details = ModuleDetails(recorder="watch", rank=1, world_size=3)
    log = view.with_metadata(modules=[tl.Module(details=details)]).to_log()
    assert [entry.name for entry in log.check().skipped] == ["rank 0, 2"]


def test_overview_shows_loss_above_grouped_blocks():
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(100))
    model = nn.Sequential(OrderedDict(layers=nn.Sequential(*blocks), head=nn.Linear(8, 1)))
    text = repr(train(model, 4, interval=2))
    assert text.index("Loss") < text.index("Outputs") < text.index("layers.96–99.*")


def test_overview_panels_share_step_axis(tmp_path):
    with tl.Writer(tmp_path / "sparse.log") as writer:
        for step in range(12):
            rms = {2: 1.0, 6: np.nan, 9: 1.0}.get(step)
            statistics = {f"fc.{suffix}": 0 for suffix in STATISTIC_SUFFIXES} | {"fc.rms": rms}
            writer.observe({"step": step, "loss": 1.0 + step} | (statistics if rms else {}))
    log = tl.load(tmp_path / "sparse.log")
    loss, layers = (element for element in render_elements(log) if isinstance(element, HeatMap))
    assert loss.columns == layers.columns == list(range(12))
    assert layers.shades.tolist() == [[BLANK] * 2 + [0] * 4 + [NAN, BLANK, BLANK] + [0] * 3]
    assert layers.probe(0, 5) == "fc, step 2: 1"
    rulers = [line for line in repr(log).splitlines() if line.split() == ["0", "10"]]
    assert len(rulers) == 2 and rulers[0] == rulers[1]


def test_blocks_are_grouped_by_number_suffix():
    names = [f"fc{number}.weight" for number in range(8, 12)]
    assert group_repeated_blocks(names, 2) == {"fc8–9.*": [0, 1], "fc10–11.*": [2, 3]}


def test_blocks_are_grouped_by_longest_list():
    names = ["0", *(f"1.h.{block}.{leaf}" for block in range(5) for leaf in ("mlp.0", "mlp.1"))]
    assert len(group_repeated_blocks(names, 11)) == 11
    assert group_repeated_blocks(names, 4) == {
        "0": [0],
        "1.h.0–1.*": [1, 2, 3, 4],
        "1.h.2–3.*": [5, 6, 7, 8],
        "1.h.4.*": [9, 10],
    }
