"""One rank never reaches init_process_group."""

import time

import torch.distributed as dist
from setting import FAULTY

if FAULTY:
    time.sleep(3600)  # culprit
dist.init_process_group("gloo")
