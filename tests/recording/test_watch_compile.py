"""tl.watch under torch.compile. On a GPU, the Inductor cases use CUDA graphs."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import tensorlog_nb as tl

from .watch_helpers import (
    Apply,
    Length,
    Norm,
    chain,
    create_batches,
    create_model,
    find_line,
    get_column,
    get_first_nan,
    get_skip_reasons,
    get_statistics,
    get_tensor_names,
    train,
    watch_training,
)

pytestmark = [
    pytest.mark.usefixtures("seeded_directory"),
    pytest.mark.filterwarnings("ignore:::torch"),
]
INDUCTOR = pytest.param({"mode": "reduce-overhead"}, marks=pytest.mark.slow, id="inductor")
AOT_EAGER = pytest.param({"backend": "aot_eager"}, id="aot_eager")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4, bias=False), nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.act(self.fc(x))


class Network(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        self.body = create_model(first=Block(), second=Block(), **layers)

    def forward(self, x):
        return self.body(x) * 2


def compile_model(model, spelling, **options):
    if spelling == "function":
        return torch.compile(model, fullgraph=True, **options)
    model.compile(fullgraph=True, **options)
    return model


def assert_same_statistics(log, eager_log):
    for row, eager_row in zip(log, eager_log, strict=True):
        names = [name for name in get_tensor_names(eager_row) if ".act" not in name]
        assert sorted(get_tensor_names(row)) == sorted(names)
        for name in names:
            expected = pytest.approx(get_statistics(eager_row, name), rel=1e-3, abs=1e-5)
            assert get_statistics(row, name) == expected, name


@pytest.mark.parametrize(
    ("spelling", "options"),
    [
        ("function", *AOT_EAGER.values),
        ("method", *AOT_EAGER.values),
        pytest.param("function", *INDUCTOR.values, marks=pytest.mark.slow),
    ],
)
def test_compiled_statistics_equal_eager_statistics(spelling, options):
    model, batches = Network(), create_batches(9)
    compiled_model = compile_model(eager_copy := copy.deepcopy(model), spelling, **options)
    for module in model, compiled_model:
        train(module, batches[:1])
    eager_log = list(watch_training(model, batches, interval=2))
    eager_log = [{name: row[name] for name in row} for row in eager_log]
    assert_same_statistics(watch_training(compiled_model, batches, interval=2), eager_log)
    assert torch.allclose(eager_copy.body.embed.weight, model.body.embed.weight, atol=1e-5)


@pytest.mark.parametrize("options", [AOT_EAGER, INDUCTOR])
@pytest.mark.parametrize(
    ("spelling", "interval", "layer", "expected", "comment"),
    [
        ("function", 1, Norm(), ("forward", "body.bad", "div", 4), "no epsilon"),
        ("method", 100, Length(), ("backward", "body.bad", "PowBackward0", 4), "length"),
    ],
)
def test_compiled_nan_has_inner_module_and_line(
    options, spelling, interval, layer, expected, comment
):
    model = compile_model(Network(bad=layer), spelling, **options)
    log = watch_training(model, create_batches(5, 4), interval=interval)
    assert get_first_nan(log) == expected and log[4].location.line == find_line(comment)


def test_model_compiled_inside_the_block_is_recorded_and_works_after_it():
    model, batches = Network(), create_batches(2)
    with tl.watch(model, "train.log") as watcher:
        train(compiled_model := torch.compile(model, backend="aot_eager", fullgraph=True), batches)
    assert all("body.first.fc.grad.rms" in row for row in watcher.log)
    assert torch.allclose(compiled_model(batches[0]), model(batches[0]))


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_equal_compiled_blocks_share_their_graphs(is_checkpointed):
    class Stack(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)
            return x

    counter = CompileCounterWithBackend("aot_eager")
    model = create_model(blocks=Stack([Block() for _ in range(10)]))
    for block in model.blocks:
        block.compile(backend=counter, fullgraph=True)
    log = watch_training(model, create_batches(4), interval=2)
    assert counter.frame_count == 2
    assert {"blocks.9.fc", "blocks.0.fc.grad"} <= set(get_tensor_names(log[2]))


def test_compiled_model_with_graph_break_and_checkpoint_is_recorded():
    def break_graph(x):
        torch._dynamo.graph_break()
        return x + 1

    class CheckpointedBlock(Block):
        def forward(self, x):
            return checkpoint(self.fc, x, use_reentrant=False)

    model, batches = Network(last=chain(fc=Block(), split=Apply(break_graph))), create_batches(2)
    eager_log = [
        {name: row[name] for name in row} for row in watch_training(copy.deepcopy(model), batches)
    ]
    log = watch_training(torch.compile(model, backend="aot_eager"), batches)
    for name in "body.first.fc", "body.last.fc.fc.grad", "body.head":
        assert get_statistics(log[1], name) == pytest.approx(get_statistics(eager_log[1], name))
    model = torch.compile(Network(last=CheckpointedBlock()), backend="aot_eager", fullgraph=True)
    assert "body.last.grad.rms" in watch_training(model, batches).features


def test_forward_pass_inside_compiled_function_is_listed_as_skipped():
    model = Network(norm=Norm())
    compute_loss = torch.compile(lambda x: model(x).sum(), backend="aot_eager", fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tl.watch(model, "train.log") as watcher:
        for batch in create_batches(3, 2):
            compute_loss(batch).backward()
            optimizer.step()
    assert get_column(watcher.log, "step") == [0, 1, 2] and watcher.log.check().serious
    assert "compiled function" in get_skip_reasons(watcher.log)["Network"]
