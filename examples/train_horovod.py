"""The same training with Horovod. To install Horovod, run scripts/install-horovod."""

import argparse

import horovod.torch as hvd
import torch
from common import batches, make_model, pick_device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--save", metavar="FILE", help="write the final weights here")
args = parser.parse_args()

hvd.init()
device = pick_device()
model = make_model().to(device)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model.named_parameters())
hvd.broadcast_parameters(model.state_dict(), root_rank=0)

for step, inputs, targets in batches(args.steps, hvd.rank(), hvd.size(), device):
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if hvd.rank() == 0 and (step % 20 == 0 or step == args.steps - 1):
        print(f"step {step:3}  loss {loss.item():.4f}")

if hvd.rank() == 0 and args.save:
    torch.save(model.state_dict(), args.save)
hvd.barrier()
