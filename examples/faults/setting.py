"""What the fault scripts share. In each of them the last rank is at fault, on the line marked `culprit`."""

import os

import torch
import torch.distributed as dist

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
FAULTY = RANK == WORLD_SIZE - 1


def train(steps=10):
    """Yields each step's number before it takes that step with DDP."""
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        yield step
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()


def reduce(steps=10):
    """The same with a bare all_reduce for a step, which starts sooner."""
    dist.init_process_group("gloo")
    for step in range(steps):
        yield step
        dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
