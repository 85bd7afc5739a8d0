"""One rank never reaches hvd.init."""

import time

import horovod.torch as hvd
from setting import FAULTY

if FAULTY:
    time.sleep(3600)  # culprit
hvd.init()
