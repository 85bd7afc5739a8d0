"""Trains with state that is sharded over the ranks, and saves it: `sharded.py dcp|deepspeed [PAUSE_FILE]`.

With a file's name, the first attempt waits for that file after its first save, and then hangs in its second one.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

library, pause_file = sys.argv[1], "".join(sys.argv[2:])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))

if library == "deepspeed":
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def load():
        return model.load_checkpoint("out")[1]["step"]

    def save(step):
        os.makedirs(f"out/step-{step}", exist_ok=True)  # only rank 0 would make it
        model.save_checkpoint("out", f"step-{step}", client_state={"step": step})

    def update(loss):
        model.backward(loss)
        model.step()
else:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    def load():
        step = max(int(name.removeprefix("step-")) for name in os.listdir("out"))
        dcp.load(loaded := state(), checkpoint_id=f"out/step-{step}")
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        return step

    def save(step):
        dcp.save(state(), checkpoint_id=f"out/step-{step}")

    def update(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


start = load() if os.path.exists("out") else 0
print(f"starts after step {start}")
for step in range(start + 1, 9):
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    loss = model(batch).square().mean()
    update(loss)
    if step % 3 == 0:
        save(step)
    if step == 3 and pause_file:
        print("saved")
        while not os.path.exists(pause_file):
            time.sleep(0.05)
        os.makedirs("out/step-6")
        with open(f"out/step-6/shard-{dist.get_rank()}", "w"):
            print("hanging")
            time.sleep(600)
print(f"rank {dist.get_rank()} ends with loss {loss.item():.8f}")
dist.barrier()
dist.destroy_process_group()
