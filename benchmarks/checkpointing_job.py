"""DDP training that saves every ten steps, notes when each step begins, and suffers each fault of a schedule once."""

import datetime
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS, COLLECTIVE_TIMEOUT = 0.05, 10
folder = Path(sys.argv[1])
schedule = json.loads((folder / "schedule.json").read_text())
faults = {step: (kind, rank) for step, kind, rank in schedule["faults"]}

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# torchrun keeps one store across restarts, and the first attempt's keys would mislead the second.
store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], next(dist.rendezvous("env://"))[0])
timeout = datetime.timedelta(seconds=COLLECTIVE_TIMEOUT)
dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)

torch.manual_seed(0)
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
checkpoint, start = folder / "checkpoint.pt", 0
if checkpoint.exists():
    saved = torch.load(checkpoint)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start = saved["steps"]
parallel = torch.nn.parallel.DistributedDataParallel(model)


def suffer(kind, step):
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif kind == "hang":
        time.sleep(3600)
    raise RuntimeError(f"the crash of step {step}")


for step in range(start, schedule["steps"]):
    mark = folder / f"step-{step}-{rank}"
    if not mark.exists():
        mark.write_text(repr(time.monotonic()))
        kind, victim = faults.get(step, (None, None))
        if victim == rank:
            suffer(kind, step)
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(step * size + rank))
    optimizer.zero_grad()
    (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    time.sleep(STEP_SECONDS)
    if rank == 0 and (step + 1) % 10 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}
        torch.save(state, folder / "new.pt")
        os.replace(folder / "new.pt", checkpoint)
dist.barrier()
dist.destroy_process_group()
