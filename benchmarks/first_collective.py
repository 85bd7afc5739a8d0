"""A worker that notes when its first all-reduce is done. With `crash`, the last rank then fails, once."""

import os
import sys
import time

import torch

if "horovod" in sys.argv:
    import horovod.torch as hvd

    hvd.init()
    rank, size, reduce = hvd.rank(), hvd.size(), hvd.allreduce
else:
    import torch.distributed as dist

    rank = int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    size = int(os.environ.get("WORLD_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # torchrun keeps one store across restarts, and the first attempt's keys would mislead the second.
    store = dist.PrefixStore(attempt, next(dist.rendezvous("env://", rank, size))[0])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    reduce = dist.all_reduce


def note(name):
    with open(f"{sys.argv[-1]}/{name}", "w") as file:
        file.write(repr(time.monotonic()))


reduce(torch.ones(1))
if "crash" in sys.argv and attempt == "0":
    if rank == size - 1:
        note("crashed")
        os._exit(1)
    time.sleep(600)
note(f"rank{rank}")
reduce(torch.ones(1))
if "horovod" not in sys.argv:
    dist.destroy_process_group()
