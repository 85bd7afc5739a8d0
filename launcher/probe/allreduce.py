"""For `launch check`: a worker that times a real all-reduce, and checks its result."""

import json
import os
import sys
import time
from typing import Any

_ELEMENTS = 4 << 20
_SECONDS = 1.0


def main(backend: str) -> None:
    torch: Any = __import__("torch.distributed")
    dist = torch.distributed
    device = f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu"
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    data = torch.empty(_ELEMENTS, device=device)
    durations: list[float] = []
    while not durations or data[0].item() == dist.get_world_size():
        # Every rank adds 1, until one has had enough and adds 0 in the first place.
        data.fill_(1)[0] = len(durations) < 2 or (sum(durations[1:]) < _SECONDS and len(durations) < 20)
        began = time.perf_counter()
        dist.all_reduce(data)
        assert data[-1].item() == dist.get_world_size(), "the all-reduce gave a wrong sum"
        durations.append(time.perf_counter() - began)
    if dist.get_rank() == 0:
        seconds = sorted(durations[1:])[len(durations[1:]) // 2]
        print(json.dumps({"backend": backend, "bytes": 4 * _ELEMENTS, "seconds": seconds}))
    dist.destroy_process_group()


if __name__ == "__main__":
    del sys.path[0]
    main(sys.argv[1])
