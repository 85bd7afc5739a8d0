"""`spawned.py RANKS PORT SCRIPT` runs the script in the children of mp.spawn."""

import os
import runpy
import sys

import torch.multiprocessing


def run(rank, size, port, script):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.argv = [script]
    sys.path.insert(0, os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    size, port, script = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    method = os.environ.get("START_METHOD", "spawn")
    torch.multiprocessing.start_processes(run, (size, port, script), nprocs=size, start_method=method)
