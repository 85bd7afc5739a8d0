"""One small, self-contained training run: a task for `launch --each examples/tasks.txt`."""

import argparse

import torch
from common import batches, make_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, required=True)
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"  # a task sees only its own GPU
model = make_model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=args.lr)
for _, inputs, targets in batches(100, device=device):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"lr {args.lr}: loss {loss.item():.4f}")
