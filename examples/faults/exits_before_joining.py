"""One rank exits with 0 before init_process_group, where the others would wait for half an hour."""

import sys

import torch.distributed as dist
from setting import FAULTY

if FAULTY:
    sys.exit(0)  # culprit
dist.init_process_group("gloo")
