"""What the scripts in this folder share: a small model under DDP or FSDP, and steps that take a known time.

They use NCCL where the workers have GPUs, and otherwise Gloo. The line that a report should give is marked `culprit`.
"""

import argparse
import os
import time

import torch
import torch.distributed as dist

RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if ON_GPU else torch.device("cpu")


def make_parser(description, mendable=True):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--library", choices=["ddp", "fsdp"], default="ddp")
    if mendable:
        parser.add_argument("--mended", action="store_true", help="apply the remedy")
    return parser


def work(seconds):
    """Stands for computing, on the device if there is one. A real GPU takes about that long."""
    if ON_GPU:
        torch.cuda._sleep(int(seconds * 1e9))
    else:
        time.sleep(seconds)


class Work(torch.autograd.Function):
    """A third of the time goes to the forward pass, and the rest to the backward pass."""

    @staticmethod
    def forward(context, inputs, seconds):
        context.seconds = seconds
        work(seconds / 3)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        work(context.seconds * 2 / 3)
        return gradient, None


class Block(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, width), torch.nn.Linear(width, 8)

    def forward(self, inputs, seconds):
        return self.second(Work.apply(self.first(inputs), seconds))


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = torch.nn.ModuleList([Block(width), Block(width)])

    def forward(self, inputs, seconds):
        for block in self.blocks:
            inputs = block(inputs, seconds / len(self.blocks))
        return inputs.sum()


def start(library="ddp", width=8):
    """Joins the group, and returns the model and its optimizer. The model's second argument is a step's seconds."""
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if ON_GPU else "gloo")
    model = Model(width).to(DEVICE)
    if library == "fsdp":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh(DEVICE.type, (WORLD_SIZE,))
        for part in (*model.blocks, model):
            fully_shard(part, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.SGD(model.parameters(), lr=0)


def take_step(model, optimizer, seconds=0.1):
    loss = model(torch.ones(1, 8, device=DEVICE), seconds)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def finish():
    dist.destroy_process_group()
