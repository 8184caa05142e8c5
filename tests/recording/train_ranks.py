"""One of two ranks on gloo. Rank 1 has a row of zeros at step 3 in each scenario."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tensorlog_nb as tl

from .watch_helpers import Apply, Length, Norm, chain, train


def add_all_reduced_zero(x):
    distributed.all_reduce(zero := torch.zeros(()))
    return x + zero


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in model.embed, model.head, model:
        fully_shard(module, mesh=mesh)
    return model


SCENARIOS = {
    "ddp_forward": (nn.parallel.DistributedDataParallel, {"bad": Norm()}),
    "ddp_backward": (nn.parallel.DistributedDataParallel, {"bad": Length()}),
    "fsdp": (shard, {"bad": Norm()}),
    "collective": (lambda model: model, {"reduce": Apply(add_all_reduced_zero), "bad": Norm()}),
}

if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    for name, (wrap, layers) in SCENARIOS.items():
        model = wrap(chain(embed=nn.Linear(4, 4, bias=False), **layers, head=nn.Linear(4, 2)))
        batches = torch.randn(5, 3, 4)
        batches[3, 0] *= rank == 0
        with tl.watch(model, directory / f"{name}.log", interval=1 if name == "collective" else 2):
            train(model, batches)
    distributed.destroy_process_group()
