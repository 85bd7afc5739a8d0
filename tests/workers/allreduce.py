"""Forms a group with torch or Horovod, and prints a sum over it."""

import json
import os
import sys

import torch

if "horovod" in sys.argv:
    import horovod.torch as hvd

    for _ in range(2 if "twice" in sys.argv else 1):
        hvd.shutdown()
        hvd.init()
    total = hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum)
    place = [hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()]
    hvd.barrier()
else:
    import torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    place = [dist.get_rank()]
    dist.destroy_process_group()
print(json.dumps({"sum": total.item(), "place": place, "port": os.environ["MASTER_PORT"]}))
