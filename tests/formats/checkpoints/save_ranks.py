"""One of two ranks on gloo, which save a sharded model and its optimizer after one step."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    # Five rows are sharded unevenly, and one row leaves rank 1 an empty shard.
    model = fully_shard(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1)), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(3, 4)).sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    grid = torch.arange(15).reshape(3, 5)
    state["columns"] = distribute_tensor(grid.bfloat16(), mesh, [Shard(1)])
    state["replicated"] = distribute_tensor(grid, mesh, [Replicate()])
    checkpoint.save(state | {"epoch": 7}, checkpoint_id=directory / "checkpoint")
    torch.save(state["model"], directory / f"rank{rank}.pt")
    distributed.destroy_process_group()
