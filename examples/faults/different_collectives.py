"""One rank takes a branch with a collective of its own."""

import torch
from setting import FAULTY, reduce

for step in reduce():
    if FAULTY and step == 5:
        torch.distributed.broadcast(torch.ones(1), 0)  # culprit
