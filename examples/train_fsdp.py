"""The same training with its parameters sharded over the workers."""

import torch
import torch.distributed as dist
from common import batches, make_model, pick_device
from torch.distributed.fsdp import fully_shard

device = pick_device()
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = make_model().to(device)
fully_shard(model, mesh=dist.init_device_mesh(device.type, (world_size,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step, inputs, targets in batches(100, rank, world_size, device):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 33 == 0:
        print(f"step {step:3}  loss {loss.item():.4f}  on {world_size} workers")

dist.barrier()
dist.destroy_process_group()
