"""What tl.watch records in a healthy run, and that it changes nothing."""

import copy
import dataclasses
import io
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tensorlog_nb as tl
from tensorlog_nb.recording.pytorch.buffer import DeviceBuffer

from .watch_helpers import (
    DEVICE,
    Apply,
    Length,
    Norm,
    approximate_statistics,
    chain,
    create_batches,
    create_model,
    get_column,
    get_origins,
    get_skip_reasons,
    get_statistics,
    get_tensor_names,
    train,
    watch_training,
)

pytestmark = pytest.mark.usefixtures("seeded_directory")


def test_statistics_match_numpy_in_execution_order():
    model = chain(fc=nn.Linear(3, 5), act=nn.ReLU(inplace=True), out=nn.Linear(5, 2)).to(DEVICE)
    x = torch.randn(2, 4, 3, device=DEVICE)
    hidden_states = model.fc(x)
    loss = model.out(hidden_states.relu()).square().sum()
    gradient, weight_gradient = torch.autograd.grad(loss, [hidden_states, model.fc.weight])
    (row,) = watch_training(model, [x], lambda y: y.square().sum())
    assert get_tensor_names(row)[:10] == [
        *["Sequential.input.0", "fc", "act", "out", "Sequential"],
        *["out.grad", "Sequential.grad", "act.grad", "fc.grad", "fc.weight.grad"],
    ]
    expected = {"fc": hidden_states, "fc.grad": gradient, "fc.weight.grad": weight_gradient}
    for name, tensor in (expected | {"fc.weight": model.fc.weight}).items():
        assert get_statistics(row, name) == approximate_statistics(tensor)
    assert row["loss"].item() == pytest.approx(loss.item())


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_statistics_neither_overflow_nor_underflow(scale, dtype):
    x = (torch.rand(3, 40, 50, 6, device=DEVICE) * scale).to(dtype).permute(0, 2, 3, 1)
    with tl.watch(model := nn.Identity(), "train.log") as watcher:
        model(x), model(x[:, 1:])
    for row, tensor in zip(watcher.log, [x, x[:, 1:]], strict=True):
        assert get_statistics(row, "Identity") == approximate_statistics(tensor)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.uint16),
        lambda x: x[:1].expand(5, 2, 2),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        lambda x: torch.view_as_complex(x),
    ],
    ids=["sparse", "float8", "uint16", "expanded", "nested", "jagged", "complex"],
)
def test_special_tensor_types_have_statistics(convert):
    x = torch.tensor([[[0.0, 2], [4, 0]]], device=DEVICE)
    with tl.watch(model := nn.Identity(), "train.log") as watcher:
        model(convert(x))
    assert get_statistics(watcher.log[0], "Identity") == approximate_statistics(x)


def test_unsupported_tensors_are_listed_as_skipped():
    packed_layer = Apply(lambda x: x.view(torch.float4_e2m1fn_x2))
    model = nn.ModuleDict({"packed": packed_layer, "mapped": nn.Tanh()})
    with tl.watch(model, "train.log") as watcher:
        packed_layer(torch.ones(2, dtype=torch.uint8))
        torch.vmap(model.mapped)(torch.ones(2, 2))
    expected = {"packed": "dtype float4_e2m1fn_x2", "mapped": "inside vmap or torch.func"}
    assert get_skip_reasons(watcher.log) == expected


def test_nested_outputs_and_repeated_calls_are_named():
    @dataclasses.dataclass
    class Output:
        last: object
        rest: object
        unset: object = dataclasses.field(init=False)

    class RepeatedCallModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(2, 2)

        def forward(self, x):
            first_output = self.fc(x)
            return Output(
                self.fc(first_output), {"pair": (first_output, None, first_output.argmax())}
            )

    with tl.watch(model := RepeatedCallModel(), "train.log") as watcher:
        (output := model(x=torch.ones(2))).last.sum().backward()
    (row,) = watcher.log
    names = [
        "RepeatedCallModel.input.x",
        "fc",
        "fc#2",
        "RepeatedCallModel:last",
        "RepeatedCallModel:rest.pair.0",
        "RepeatedCallModel:rest.pair.2",
    ]
    assert get_tensor_names(row)[:6] == names
    assert {"fc.grad", "fc#2.grad"} <= set(get_tensor_names(row))
    assert get_statistics(row, "fc#2") == approximate_statistics(output.last)


def test_module_name_takes_precedence_over_statistic_name():
    model = chain(encoder=chain(max=nn.Linear(4, 3)))
    with tl.watch(model, "train.log", keep=True) as watcher, torch.no_grad():
        output = model(torch.randn(2, 4))
    assert np.array_equal(watcher.log[0]["encoder.max"], output)
    assert watcher.log[0]["encoder.max()"].item() == output.max().item()


def test_calls_that_share_a_backward_pass_are_one_observation():
    with tl.watch(model := nn.Linear(2, 2), "train.log") as watcher:
        for _ in range(3):
            (model(torch.ones(2)) - model(torch.zeros(2))).sum().backward()
        assert len(watcher.log) == 3
        for _ in range(4):
            output = model(torch.ones(2))
        assert len(watcher.log) == 6 and output.requires_grad
    assert ["Linear#2.grad.rms" in row for row in watcher.log] == [True] * 3 + [False] * 4
    assert get_column(watcher.log, "step") == list(range(7))


def test_step_counts_optimizer_steps_under_accumulation_and_validation():
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tl.watch(model, "train.log", initial_step=10, interval=2) as watcher:
        for first, second, validation in create_batches(9).unflatten(0, (3, 3)):
            model(first).sum().backward()
            model(second).sum().backward()
            optimizer.step()
            with torch.no_grad():
                model(validation)
    assert get_column(watcher.log, "step") == [10, 10, 11, 11, 11, 12, 12, 12, 13]
    assert ["embed.rms" in row for row in watcher.log] == [
        step % 2 == 0 for step in get_column(watcher.log, "step")
    ]
    assert [row.id for row in watcher.log if "embed.weight.rms" in row] == [1, 7]


def test_optimizers_with_disjoint_parameters_share_a_step():
    model = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in model.values()]
    with tl.watch(model, "train.log") as watcher:
        for optimizer in optimizers * 3:
            model.critic(model.generator(torch.ones(2))).backward()
            optimizer.step()
    assert get_column(watcher.log, "step") == [0, 0, 1, 1, 2, 2]


def test_backward_pass_of_another_model_is_ignored():
    model, other = create_model(), create_model()
    with tl.watch(model, "train.log") as watcher:
        for batch in create_batches(2):
            train(model, [batch])
            train(other, [batch])
    assert get_column(watcher.log, "step") == [0, 1]


@pytest.mark.parametrize("position", ["before_forward", "before_backward", "after_step"])
def test_metrics_belong_to_their_step(position):
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tl.watch(model, "train.log", interval=2) as watcher:
        for step, batch in enumerate(create_batches(3)):
            metrics = {position: {"rate": torch.tensor(step / 2)}}
            watcher.record_metrics(**metrics.get("before_forward", {}))
            loss = model(batch).sum()
            watcher.record_metrics(**metrics.get("before_backward", {}))
            loss.backward()
            optimizer.step()
            watcher.record_metrics(**metrics.get("after_step", {}))
        with pytest.raises(tl.UsageError, match="'rate' must be one real number"):
            watcher.record_metrics(rate=torch.ones(2))
    assert get_column(watcher.log, "rate") == [0, 0.5, 1]


def test_loss_and_gradients_exclude_the_loss_scale():
    model, batch = create_model(), create_batches(1)[0]
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.GradScaler(DEVICE, 128.0)
    with tl.watch(model, "train.log") as watcher:
        scaler.scale(loss := model(batch).sum()).backward()
        scaler.step(optimizer)
    (row,) = watcher.log
    assert (row["loss"].item(), row["loss_scale"].item()) == (loss.item(), 128)
    assert get_statistics(row, "head.bias.grad") == approximate_statistics(model.head.bias.grad)


class StatefulModel(nn.Module):
    """It has each kind of state that a replay could modify."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.3)
        self.generator, self.total = torch.Generator(), torch.zeros(())
        self.call_count, self.history = 0, []

    def forward(self, x):
        self.call_count += 1
        self.history.append(random.random() + np.random.random())
        self.total += torch.rand((), generator=self.generator)
        return self.dropout(x) + self.norm(x).detach().mean() * x


@pytest.mark.parametrize("has_fault", [False, True])
@pytest.mark.parametrize("has_autocast", [False, True])
def test_training_state_is_bitwise_unchanged(has_autocast, has_fault):
    def run(model):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        optimizer, state = torch.optim.Adam(model.parameters()), model.stateful
        for batch in create_batches(3, 1 if has_fault else None):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=has_autocast):
                loss = model(batch).float().square().mean()
            loss.backward()
            for parameter in model.embed.weight, model.head.weight:
                parameter.grad.nan_to_num_()
            optimizer.step()
        tensors = [*model.state_dict().values(), model.head.weight.grad, state.total]
        tensors += [torch.rand(1, device=DEVICE), state.generator.get_state()]
        scalars = [state.call_count, state.history, random.random(), np.random.random()]
        return [tensor.tolist() for tensor in tensors], scalars

    expected = run(create_model(stateful=StatefulModel(), length=Length()))
    torch.manual_seed(0)
    with tl.watch(
        model := create_model(stateful=StatefulModel(), length=Length()), "a.log"
    ) as watcher:
        assert run(model) == expected
    assert any(origin.operation for origin in get_origins(watcher.log)) == has_fault


def test_transformer_fast_path_stays_enabled():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = torch.randn(2, 5, 8)
    with torch.no_grad():
        expected = model(x)
        with tl.watch(model, "eval.log") as watcher:
            assert torch.equal(model(x), expected)
    assert "linear1.rms" not in watcher.log.features


def test_user_modes_see_the_same_operations():
    class DispatchCounter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operations.append(func)
            return func(*args, **kwargs or {})

    class FunctionCounter(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            operations.append(func)
            return func(*args, **kwargs or {})

    def list_operations():
        model.zero_grad()
        operations.clear()
        with DispatchCounter(), FunctionCounter():
            for batch in batches:
                model.zero_grad()
                model(batch).sum().backward()
        return operations.copy()

    model, batches, operations = create_model(length=Length()), list(create_batches(2, 1)), []
    expected = list_operations()
    with tl.watch(model, "train.log") as watcher:
        assert list_operations() == expected
    assert get_origins(watcher.log)[-1].operation


def test_step_makes_two_readbacks(monkeypatch):
    readbacks, start_readback = [], DeviceBuffer.start_readback
    monkeypatch.setattr(
        DeviceBuffer, "start_readback", lambda b: readbacks.append(start_readback(b))
    )
    watch_training(create_model(norm=nn.BatchNorm1d(4)), create_batches(5))
    assert len(readbacks) == 2 * 5


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_exception_keeps_the_log_and_restores_pytorch(error):
    def raise_on_nan(x):
        if x.isnan().any():
            raise error
        return x

    originals = nn.Module.__call__, torch.autograd.backward, torch.GradScaler.step
    model = chain(fc=nn.Linear(2, 2, bias=False), norm=Norm(), last=Apply(raise_on_nan))
    with pytest.raises(error), tl.watch(model, "train.log") as watcher:
        with pytest.raises(error):
            model(torch.zeros(2))
        model(torch.ones(2)).sum().backward()
        model(torch.zeros(2))
    assert len(watcher.log) == 3 and watcher.log.check()[0].title.endswith("from norm")
    assert originals == (nn.Module.__call__, torch.autograd.backward, torch.GradScaler.step)


def test_two_watchers_can_close_in_any_order():
    original, models = nn.Module.__call__, [create_model(), create_model()]
    watchers = [tl.watch(model, f"{i}.log").__enter__() for i, model in enumerate(models)]
    for watcher in watchers:
        for model in models:
            train(model, create_batches(1))
        watcher.__exit__(None, None, None)
    assert [len(watcher.log) for watcher in watchers] == [1, 2] and nn.Module.__call__ is original


def test_concurrent_call_is_listed_as_skipped():
    def call_from_thread(x):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=lambda: results.append(model(x + 1)))
            thread.start(), thread.join()
        return x

    results, model = [], Apply(call_from_thread)
    with tl.watch(model, "train.log") as watcher:
        model(torch.zeros(1))
    assert results == [1] and get_column(watcher.log, "Apply.max") == [0]
    assert get_skip_reasons(watcher.log) == {"Apply": "called from two threads at once"}


def test_watched_model_can_be_copied_and_pickled():
    with tl.watch(model := chain(fc=nn.Linear(2, 2)), "train.log") as watcher:
        torch.save(output := model(torch.ones(2)), io.BytesIO())
        output.sum().backward()
        for model_copy in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            model_copy(torch.ones(2))
    assert len(watcher.log) == 1


def test_keep_stores_selected_modules_at_selected_steps():
    model = chain(fc1=nn.Linear(2, 3), act=nn.ReLU(inplace=True), fc2=nn.Linear(3, 1))
    x = torch.randn(8, 2)
    expected = model.fc1(x).detach().numpy()
    log = watch_training(model, [x] * 4, keep="fc?", steps=range(0, 9, 2), interval=100)
    assert ["fc1" in row for row in log] == [True, False, True, False] and "act" not in log
    assert np.array_equal(log[0]["fc1"], expected) and log[2]["fc2.weight.grad"].shape == (1, 3)


def test_float16_and_bfloat16_are_recorded_as_original_types():
    model = chain(narrow=Apply(torch.Tensor.half), brain=Apply(torch.Tensor.bfloat16))
    with tl.watch(model, "train.log", keep="brain") as watcher:
        model(torch.ones(2))
    types = {name: info.original_type for name, info in watcher.log.metadata.features.items()}
    assert types == {"brain": "bfloat16", "narrow.max": "float16"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep": "embedd"}, tl.UnknownNameError, "'embed'"),
        ({"interval": 0}, tl.UsageError, "interval must be an integer of at least 1, got 0"),
        ({"initial_step": 1.5}, tl.UsageError, "initial_step must be an integer"),
        ({"on_nan": "stop"}, tl.UsageError, "got 'stop'"),
        ({"steps": "0"}, tl.UsageError, "steps must be integers"),
        ({"model": {}}, tl.UsageError, "must be a PyTorch module, got dict"),
        ({"out": "missing/train.log"}, tl.WriteError, "missing"),
        ({"out": "train.parquet"}, tl.UsageError, "incrementally"),
    ],
)
def test_invalid_argument_raises_before_training(options, error, message):
    arguments = {"model": create_model(), "out": "train.log"} | options
    with pytest.raises(error, match=message), tl.watch(**arguments):
        pytest.fail("The block was entered.")


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("covers_model", [False, True])
def test_checkpointing_records_the_same_statistics(use_reentrant, covers_model):
    def record(is_checkpointed):
        def call(module, x):
            return (
                checkpoint(module, x, use_reentrant=use_reentrant) if is_checkpointed else module(x)
            )

        outer.function = lambda x: inner(x) if covers_model else call(inner, x)
        model.zero_grad()
        with tl.watch(model, "train.log") as watcher:
            x = batch.clone().requires_grad_()
            (call(model, x) if covers_model else model(x)).sum().backward()
        (row,) = watcher.log
        return {name: row[name].item() for name in row if ".input." not in name}

    inner, outer = chain(fc=nn.Linear(4, 4), norm=Norm()), Apply(None)
    outer.inner = inner
    model, batch = create_model(outer=outer), create_batches(1)[0]
    assert record(True) == pytest.approx(record(False))


def test_log_without_any_call_reports_it():
    with tl.watch(nn.ReLU(), "train.log") as watcher:
        pass
    assert watcher.log.check()[0].title == "No call of the model was recorded"
