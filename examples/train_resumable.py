"""Training that survives a restart: it saves as it goes, and resumes from the last checkpoint.

    launch --max-restarts 3 --restart-args=--resume examples/train_resumable.py

Hosts without a shared file system need `--share checkpoint.pt` too. On SIGUSR1 it saves and exits, for `--requeue`.
"""

import argparse
import os
import signal
import time

import torch
import torch.distributed as dist
from common import batches, make_model, pick_device
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--checkpoint", default="checkpoint.pt")
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--resume", action="store_true")
parser.add_argument(
    "--pause", type=float, default=0, help="seconds to add to each step, to leave time for faults"
)
args = parser.parse_args()

device = pick_device()
signals = []
signal.signal(signal.SIGUSR1, lambda signum, _: signals.append(signum))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
model = make_model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

start = 0
if args.resume and os.path.exists(args.checkpoint):
    saved = torch.load(args.checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["steps"]
print(f"pid {os.getpid()} starts at step {start}")

parallel = DistributedDataParallel(model)
for step, inputs, targets in batches(args.steps, rank, world_size, device, start):
    loss = torch.nn.functional.mse_loss(parallel(inputs), targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(args.pause)
    # The signal finds the ranks at different steps, so they agree on where to stop.
    must_stop = torch.tensor(len(signals), device=device)
    dist.all_reduce(must_stop)
    if rank == 0 and (must_stop or (step + 1) % args.save_every == 0 or step == args.steps - 1):
        # Written aside and renamed, so that a kill cannot leave half a checkpoint.
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}
        torch.save(state, args.checkpoint + ".new")
        os.replace(args.checkpoint + ".new", args.checkpoint)
        print(f"saved after step {step}, loss {loss.item():.4f}")
    if must_stop:
        break

dist.barrier()
dist.destroy_process_group()
