"""Reads its own threads as the probe does, thousands of times, while finalizers keep letting go of the GIL."""

import gc
import os
import random
import runpy
import sys
import threading
import time
import types

READINGS = 2000
live = types.SimpleNamespace(**runpy.run_path(sys.argv[1]))


class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.0003)
        Garbage()


def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0.0001)


def read():
    for _ in range(READINGS):
        for thread, innermost in live.other_threads().items():
            live.exception_in(thread)
            live.exception_type_in(thread)
            for frame in live.with_callers(innermost)[::170]:
                live.variables(frame, "depth")
        time.sleep(0.0001)
    print("read", flush=True)


sys.setswitchinterval(1e-5)
chance = random.Random(0)
reader = threading.Thread(target=read)
reader.start()
Garbage()
while reader.is_alive():
    gc.set_threshold(chance.randint(1, 30))
    is_collecting = chance.random() < 0.9
    (gc.enable if is_collecting else gc.disable)()
    descend(chance.randint(1, 700))
    threading.Thread(target=descend, args=[3]).start()
    assert gc.isenabled() == is_collecting
os._exit(0)
