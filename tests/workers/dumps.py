"""Runs a script, and dumps the flight recorder in each of torch's ways whenever the file `dump` appears.

`dumps.py SCRIPT ARGS...` writes pickle/trace_RANK, json/trace_RANK.json and active/trace_RANK, which has
only the active entries.
"""

import functools
import os
import runpy
import sys
import threading
import time

import torch


def dump():
    while not os.path.exists("dump"):
        time.sleep(0.05)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend = torch.distributed.group.WORLD._get_backend(device).name()
    name = "_dump_nccl_trace" if backend == "nccl" else "_dump_fr_trace"
    choice = {"backend": backend} if backend == "nccl2" else {}
    as_pickle, as_json = (
        functools.partial(getattr(torch._C._distributed_c10d, name + end), **choice) for end in ("", "_json")
    )
    files = {
        "pickle/trace_{}": as_pickle(),
        "json/trace_{}.json": as_json(),
        "active/trace_{}": as_pickle(True, False, True),
    }
    for path, data in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path.format(os.environ["RANK"]), "wb") as file:
            file.write(data)
    print("dumped", flush=True)


threading.Thread(target=dump, daemon=True).start()
del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
