"""One rank raises and then takes long to exit, so the others fail, and exit, before it."""

import time

import torch.distributed as dist
from setting import FAULTY, reduce

try:
    for step in reduce():
        if FAULTY and step == 5:
            raise ValueError("a bad batch")  # culprit
finally:
    if FAULTY:
        dist.destroy_process_group()
        time.sleep(60)
