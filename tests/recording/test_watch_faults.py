"""Each test plants a NaN or an infinity, and checks the origin that tl.watch reports."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorlog_nb as tl

from .watch_helpers import (
    DEVICE,
    Apply,
    Length,
    Norm,
    chain,
    create_batches,
    create_model,
    find_line,
    get_column,
    get_first_nan,
    get_origins,
    train,
    watch_training,
)

pytestmark = pytest.mark.usefixtures("seeded_directory")
at_sampled_and_unsampled_steps = pytest.mark.parametrize("interval", [1, 100])


@at_sampled_and_unsampled_steps
def test_forward_nan_has_module_operation_line_and_tensors(interval):
    batches = create_batches(5, 3)
    log = watch_training(create_model(norm=Norm()), batches, interval=interval)
    assert get_first_nan(log) == ("forward", "norm", "div", 3)
    (finding,) = log.check().serious
    assert finding.title == "The first NaN comes from norm" and finding.kind == "first-nan"
    assert f"watch_helpers.py line {find_line('no epsilon')}," in finding.explanation
    assert log[3].location.line == find_line("no epsilon")
    assert not log[3]["norm.input.0"][1].any() and np.isnan(log[3]["norm"][1]).all()
    assert np.array_equal(log[3]["Sequential.input.0"], batches[3].cpu())
    assert get_origins(log)[-1].phase == "parameter"
    for name in "part.log", "part.parquet", "part.npz":
        log[2:].save(name)
        assert tl.load(name).check().to_records() == log[2:].check().to_records()


def test_statistics_locate_the_nan_without_a_trail():
    watch_training(create_model(norm=Norm()), create_batches(3, 1))
    Path("train.log.trail").unlink()
    assert tl.load("train.log").check()[0].title == "The first NaN is in norm"


@at_sampled_and_unsampled_steps
@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_backward_nan_has_node_forward_line_and_gradients(interval, use_reentrant):
    class Block(nn.Sequential):
        def forward(self, x):
            if use_reentrant is None:
                return super().forward(x)
            return checkpoint(super().forward, x, use_reentrant=use_reentrant)

    model = create_model(block=Block(nn.Dropout(0.1), Length()))
    log = watch_training(model, create_batches(3, 1), interval=interval)
    assert get_first_nan(log) == ("backward", "block.1", "PowBackward0", 1)
    explanation = log.check().serious[0].explanation
    assert "SqrtBackward" in explanation and f"line {find_line('length')}" in explanation
    assert np.isinf(log[1]["block.1.grad_output.0"]).any()
    assert np.isnan(log[1]["block.1.grad_input.0"]).any()


def test_replay_runs_the_backward_pass_on_its_own_thread():
    """The thread of a GPU would number the nodes of a reentrant checkpoint anew."""
    flags = []
    probe = Apply(lambda x: flags.append(torch.autograd.is_multithreading_enabled()) or x)
    watch_training(create_model(probe=probe, length=Length()), create_batches(1, 0))
    assert flags == [True, False]


def test_nan_between_submodules_is_attributed_to_their_parent():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.act = nn.Linear(2, 2), nn.ReLU(inplace=True)

        def forward(self, x):
            y = torch.empty_like(x)
            y[:] = (x - 2).log_()  # between
            return self.fc(self.act(y.view(2)))

    log = watch_training(chain(parent=Parent()), [torch.ones(2)])
    assert get_first_nan(log) == ("forward", "parent", "log", 0)
    assert log[0].location.line == find_line("between")


@at_sampled_and_unsampled_steps
@pytest.mark.parametrize(("function", "phase"), [(Norm(), "between"), (Length(), "backward")])
def test_nan_outside_any_module_call_names_both_neighbors(function, phase, interval):
    model = create_model()
    with tl.watch(model, "train.log", interval=interval) as watcher:
        for batch in create_batches(2, 1):
            model.head(function(model.embed(batch))).sum().backward()
    assert get_first_nan(watcher.log) == (phase, "head", "", 1)
    assert get_origins(watcher.log)[0].previous_module == "embed"


def test_replay_uses_the_random_state_of_the_failing_call():
    model = create_model(noise=Apply(lambda x: x * (torch.rand_like(x) - 0.01).sqrt()))
    log = watch_training(model, create_batches(40), interval=100)
    *origin, step = get_first_nan(log)
    assert origin == ["forward", "noise", "sqrt"] and step > 0


def test_replay_uses_the_batch_from_before_it_was_overwritten():
    model = chain(shift=Apply(lambda x: x.sub_(1).log().nan_to_num(-1.0).sqrt()))
    with tl.watch(model, "train.log") as watcher:
        model(torch.tensor([1.5]))
    assert get_first_nan(watcher.log)[2] == "sqrt" and watcher.log[0]["Sequential.input.0"] == 1.5


def test_fault_that_does_not_reproduce_has_module_but_no_operation():
    call_numbers = itertools.count()
    model = create_model(flaky=Apply(lambda x: x * (torch.nan if next(call_numbers) == 1 else 1)))
    assert get_first_nan(watch_training(model, create_batches(2))) == ("forward", "flaky", "", 1)


def test_nan_that_is_masked_inside_a_module_is_not_reported():
    model = chain(safe=Apply(lambda x: torch.where(x > 0, x.log(), 0)), fc=nn.Linear(2, 2))
    assert not watch_training(model, [torch.tensor([-1.0, 2])]).check()


@at_sampled_and_unsampled_steps
def test_nan_in_batch_loss_or_loss_gradient_has_its_phase(interval):
    def get_phase(batches, compute_loss):
        log = watch_training(
            create_model(), batches, compute_loss, interval=interval, initial_step=1
        )
        assert log.check().serious
        return get_first_nan(log)[0], get_origins(log)[0].tensor.rpartition(".")[2]

    batches = create_batches(1)
    assert get_phase(batches * torch.nan, torch.sum) == ("input", "0")
    assert get_phase(batches, lambda y: y.sum() + torch.nan) == ("loss", "loss")
    assert get_phase(batches, lambda y: (y * 0).sqrt().sum()) == ("loss", "grad")


@at_sampled_and_unsampled_steps
def test_nan_written_by_optimizer_is_attributed_to_it(interval):
    model = chain(table=nn.Embedding(9, 2), head=nn.Linear(2, 1)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    batches = [torch.arange(2).to(DEVICE)] * 3
    log = watch_training(model, batches, optimizer=optimizer, interval=interval, initial_step=7)
    (origin,) = get_origins(log)
    assert (origin.phase, origin.module_type, origin.tensor) == (
        "optimizer",
        "Adam",
        "table.weight",
    )
    assert get_first_nan(log)[3] == 7 and origin.nan_count == 14


@at_sampled_and_unsampled_steps
def test_overflow_in_running_variance_is_attributed_to_buffer(interval):
    model = chain(norm=nn.BatchNorm1d(4), clip=Apply(torch.nan_to_num)).to(DEVICE)
    batches = create_batches(3)
    batches[1] *= 1e25
    (origin,) = get_origins(watch_training(model, batches, interval=interval))
    assert (origin.phase, origin.tensor, origin.row) == ("buffer", "norm.running_var", 1)


def test_nan_in_initial_parameter_is_reported_and_infinite_buffer_is_not():
    model = create_model()
    model.register_buffer("mask", torch.tensor([-torch.inf, torch.inf]))
    assert not get_origins(watch_training(model, create_batches(2)))
    model.head.bias.data[0] = torch.nan
    assert get_first_nan(watch_training(model, create_batches(2)))[::2] == (
        "parameter",
        "head.bias",
    )


@at_sampled_and_unsampled_steps
def test_nan_is_located_when_forward_raises(interval):
    def sample(x):
        # torch.compile turns the validation off for the whole process.
        logits = x.abs().log() * 0
        return torch.distributions.Categorical(logits=logits, validate_args=True).sample()

    model = chain(embed=nn.Linear(4, 4, bias=False), policy=Apply(sample)).to(DEVICE)
    with pytest.raises(ValueError), tl.watch(model, "train.log", interval=interval) as watcher:
        for batch in create_batches(3, 2):
            model(batch)
    assert get_first_nan(watcher.log) == ("forward", "policy", "mul", 2)
    assert watcher.log.check().serious and "policy.input.0" in watcher.log[2]


def test_exception_unrelated_to_a_masked_nan_is_no_fault():
    model = Apply(lambda x: torch.where(x > 0, x.log(), 0).view(7))
    with pytest.raises(RuntimeError), tl.watch(model, "train.log") as watcher:
        model(-torch.ones(2))
    assert len(watcher.log) == 1 and not get_origins(watcher.log)


@pytest.mark.filterwarnings("ignore:Error detected in", "ignore:Anomaly Detection")
def test_nan_is_located_when_backward_raises():
    model = create_model(length=Length())
    with pytest.raises(RuntimeError), tl.watch(model, "a.log") as watcher:  # noqa: SIM117
        with torch.autograd.detect_anomaly():
            train(model, create_batches(2, 1))
    assert get_first_nan(watcher.log) == ("backward", "length", "PowBackward0", 1)


def test_overflow_is_reported_with_or_without_a_nan():
    x = torch.tensor([1.0, 1e3])
    log = watch_training(chain(exp=Apply(torch.exp), norm=nn.LayerNorm(2)), [x])
    assert log.check()[0].title == "The first NaN comes from norm, after an infinity from exp"
    with tl.watch(model := chain(exp=Apply(torch.exp), act=nn.Tanh()), "train.log") as watcher:
        model(x)
    assert [f.title for f in watcher.log.check().serious] == ["The first infinity comes from exp"]


def test_infinity_of_a_mask_is_no_error_until_a_nan_follows():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.softmax = nn.Linear(4, 4), nn.Softmax(-1)
            self.mask = Apply(lambda pair: pair[0].masked_fill(pair[1], -torch.inf))  # the mask

        def forward(self, x, *, hidden):
            return self.softmax(self.mask((self.query(x), hidden)))

    hidden = torch.tensor([False, False, True, True])
    with tl.watch(model := Attention(), "train.log") as watcher:
        for mask in hidden, hidden, hidden | True:
            model(torch.ones(4), hidden=mask)[0].backward()
    finite = watcher.log[:2]
    assert [finding.severity for finding in finite.check()] == ["info"]
    assert [finding.severity for finding in finite.with_roles(infinite="ma*").check()] == ["info"]
    finding = watcher.log.with_roles(infinite="mask").check()[0]
    assert finding.serious and finding.title.endswith("softmax, after an infinity from mask")
    assert f"line {find_line('the mask')}," in finding.explanation


def train_with_scaler(model, batches):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.GradScaler(DEVICE, 2.0**18)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(batch).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@at_sampled_and_unsampled_steps
def test_scale_overflow_is_distinguished_from_a_fault(interval):
    model = create_model(length=Length())
    with tl.watch(model, "train.log", interval=interval, on_nan="raise") as watcher:
        train_with_scaler(model, create_batches(12))
        assert get_origins(watcher.log) and not watcher.log.check().serious
        with pytest.raises(tl.NonFiniteError, match="backward pass of length"):
            train_with_scaler(model, create_batches(12, 9))
    assert get_column(watcher.log, "step") == list(range(22))
    assert get_first_nan(watcher.log)[::3] == ("backward", 21)


@at_sampled_and_unsampled_steps
def test_on_nan_raise_stops_before_the_optimizer(interval):
    model, batches = create_model(norm=Norm()), create_batches(5, 2)
    with pytest.raises(tl.NonFiniteError, match="The first NaN comes from norm") as exception_info:
        watch_training(model, batches, interval=interval, on_nan="raise")
    assert tl.load("train.log").check()[0].explanation in str(exception_info.value)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_persistent_fault_is_replayed_with_backoff():
    call_numbers = itertools.count()
    model = create_model(count=Apply(lambda x: x + 0 * next(call_numbers)), norm=Norm())
    log = watch_training(model, create_batches(70, 0), interval=100)
    assert next(call_numbers) <= 70 + 9 and len(get_origins(log)) == 70


def test_optimizer_fault_is_reported_again_after_parameters_are_restored():
    model = chain(table=nn.Embedding(9, 2))
    initial_weight = model.table.weight.detach().clone()
    with tl.watch(model, "train.log") as watcher:
        for eps in 0, 1e-8, 0:
            model.table.weight.data.copy_(initial_weight)
            train(model, [torch.arange(2)], optimizer=torch.optim.Adam(model.parameters(), eps=eps))
    assert [(o.phase, o.row) for o in get_origins(watcher.log)] == [
        ("optimizer", 0),
        ("optimizer", 2),
    ]


@pytest.mark.parametrize(("factor", "is_named"), [(1e30, True), (1e3, False), (-1e30, False)])
def test_huge_inputs_are_traced_to_the_module_that_computed_them(factor, is_named):
    grow, nan_layer = Apply(lambda x: x * factor), Apply(lambda x: (x - x) / 0)
    model = chain(grow=grow, carry=nn.Identity(), invalid=nan_layer)
    with tl.watch(model, "train.log") as watcher:
        model(torch.ones(3))
    (finding,) = watcher.log.check().serious
    assert finding.title == "The first NaN comes from invalid"
    assert ("1e+30 in grow" in finding.explanation) == is_named
