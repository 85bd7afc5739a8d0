"""Spares the tests' workers work that has no bearing on the launcher."""

import atexit
import gc
import sys


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "torch.version":
            # Collecting garbage among torch's modules, on import and on exit, is a quarter of a short worker's life.
            gc.set_threshold(200_000)
            atexit.register(gc.freeze)
        if name == "deepspeed.runtime.engine":
            # DeepSpeed then uses Gloo alone, as it does off Linux, and skips minutes of compiling.
            sys.modules["deepspeed.ops"].__compatible_ops__["deepspeed_shm_comm"] = False


sys.meta_path.insert(0, Finder)
