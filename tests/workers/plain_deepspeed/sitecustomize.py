"""Has DeepSpeed use Gloo alone, as it does off Linux. Else it spends minutes compiling an optional CPU extension."""

import sys


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "deepspeed.runtime.engine":
            sys.modules["deepspeed.ops"].__compatible_ops__["deepspeed_shm_comm"] = False


sys.meta_path.insert(0, Finder)
