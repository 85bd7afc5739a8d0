"""The model and the generated data that the examples share."""

import os

import torch

FEATURES = 16
BATCH = 96


def pick_device():
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    return torch.device("cuda", torch.cuda.current_device())


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(FEATURES, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def batches(steps, rank=0, world_size=1, device="cpu", start=0):
    """Each step's number, and this rank's share of a batch that depends on that number alone."""
    for step in range(start, steps):
        inputs = torch.randn(BATCH, FEATURES, generator=torch.Generator().manual_seed(step))
        targets = inputs @ torch.linspace(-1, 1, FEATURES).unsqueeze(1)
        yield step, inputs[rank::world_size].to(device), targets[rank::world_size].to(device)
