"""One rank never submits a broadcast that the others wait for."""

import time

import horovod.torch as hvd
import torch
from setting import FAULTY

hvd.init()
hvd.broadcast(torch.ones(1), root_rank=0, name="w0_0")
if FAULTY:
    time.sleep(3600)  # culprit
hvd.broadcast(torch.ones(1), root_rank=0, name="w1_0")
