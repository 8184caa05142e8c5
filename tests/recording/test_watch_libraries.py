"""tl.watch with torch.distributed, transformers, PEFT and Lightning."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorlog_nb as tl

from ..tools import run_two_ranks
from .watch_helpers import (
    Norm,
    approximate_statistics,
    create_batches,
    create_model,
    get_column,
    get_first_nan,
    get_origins,
    get_skip_reasons,
    get_statistics,
    watch_training,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("seeded_directory"),
    pytest.mark.filterwarnings("ignore", "error::tensorlog_nb.TensorLogWarning"),
]


@pytest.fixture(scope="module")
def rank_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    for stale_name in "fsdp.log", "fsdp.rank2.log":
        with tl.Writer(directory / stale_name) as writer:
            writer.observe({"stale": 1})
    run_two_ranks(f"{__package__}.train_ranks", directory)
    return directory


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("ddp_forward", ("forward", "bad", "div", 3)),
        ("ddp_backward", ("backward", "bad", "PowBackward0", 3)),
        ("fsdp", ("forward", "bad", "", 3)),
        ("collective", ("forward", "bad", "", 3)),
    ],
)
def test_first_nan_of_two_ranks_names_its_rank(rank_directory, scenario, expected):
    assert get_first_nan(tl.load(rank_directory / f"{scenario}.rank1.log")) == expected
    log = tl.load(rank_directory / f"{scenario}.log")
    assert sorted(get_column(log, "rank")) == [0] * 5 + [1] * 5
    assert "embed.weight.grad.rms" in log.features and not get_skip_reasons(log)
    finding = str(log.check().serious[0])
    assert "bad" in finding and "rank 1" in finding and "step 3" in finding


def test_tensor_parallel_model_records_local_shards():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        model, mesh = create_model(norm=Norm()).cpu(), init_device_mesh("cpu", (1,))
        batches = create_batches(2, 1).cpu()
        expected = model(batches[0])
        parallelize_module(model, mesh, {"head": ColwiseParallel(use_local_output=False)})
        log = watch_training(model, batches)
    finally:
        torch.distributed.destroy_process_group()
    assert get_statistics(log[0], "head") == approximate_statistics(expected)
    assert {"head.grad.rms", "head.weight.grad.rms"} <= set(log[0]) and not get_skip_reasons(log)
    assert get_first_nan(log) == ("forward", "norm", "div", 1)


@pytest.mark.parametrize("has_lora", [False, True])
def test_transformers_trainer_is_recorded_with_accumulation_and_checkpointing(has_lora):
    import peft
    import transformers

    def create_trainer():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=32,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            rms_norm_eps=0.0,
        )
        model = transformers.LlamaForCausalLM(config)
        model.model.embed_tokens.weight.data[0] = 0
        model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if has_lora else model
        arguments = transformers.TrainingArguments(
            "output",
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            save_strategy="no",
            weight_decay=0.0,
            disable_tqdm=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in tokens]
        return transformers.Trainer(model, arguments, train_dataset=rows)

    tokens = torch.randint(1, 32, (8, 6))
    expected_loss = create_trainer().train().training_loss
    with tl.watch((trainer := create_trainer()).model, "train.log", on_nan="raise") as watcher:
        assert trainer.train().training_loss == expected_loss
    assert get_column(watcher.log, "step") == [0, 0, 1, 1, 2, 2, 3, 3] and not watcher.log.check()
    assert sum(get_column(watcher.log, "loss")) / 4 == pytest.approx(expected_loss)
    tokens[5, 2] = 0
    with tl.watch((trainer := create_trainer()).model, "train.log", interval=100) as watcher:
        trainer.train()
    phase, module, operation, step = get_first_nan(watcher.log)
    assert (phase, operation, step) == ("forward", "mul", 2)
    assert module.endswith("layers.0.input_layernorm")
    assert get_origins(watcher.log)[1].stack[-1].path.endswith("modeling_llama.py")


def test_lightning_training_step_is_recorded():
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = create_model(norm=Norm()), nn.Linear(2, 1)

        def training_step(self, batch):
            return self.head(self.encoder(batch).relu()).square().mean()

        def validation_step(self, batch):
            self.head(self.encoder(batch))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, logger=False, enable_checkpointing=False
    )
    model = Task()
    with pytest.raises(tl.NonFiniteError), tl.watch(model, "train.log", on_nan="raise"):
        trainer.fit(
            model, *(DataLoader(b.cpu(), None) for b in (create_batches(8, 5), create_batches(2)))
        )
    log = tl.load("train.log")
    assert get_column(log, "step") == [0, 0, 0, 0, 1, 1, 2, 2]
    assert get_first_nan(log) == ("forward", "encoder.norm", "div", trainer.global_step)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
