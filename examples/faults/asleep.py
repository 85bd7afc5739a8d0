"""One rank's data loading hangs, and the others wait in DDP's backward pass."""

import time

from setting import FAULTY, train


def read_next_shard():
    time.sleep(3600)  # culprit


for step in train():
    if FAULTY and step == 5:
        read_next_shard()
