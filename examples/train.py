"""Data-parallel training with DDP on generated data. Nothing here is specific to `launch`.

Every rank draws the same batch and takes its share, so any number of workers ends with the same weights.
"""

import argparse

import torch
import torch.distributed as dist
from common import batches, make_model, pick_device
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save", metavar="FILE", help="write the final weights here")
args = parser.parse_args()

device = pick_device()
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = DistributedDataParallel(make_model().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step, inputs, targets in batches(args.steps, rank, world_size, device):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and (step % 20 == 0 or step == args.steps - 1):
        print(f"step {step:3}  loss {loss.item():.4f}")

if rank == 0 and args.save:
    torch.save(model.module.state_dict(), args.save)
dist.barrier()
dist.destroy_process_group()
