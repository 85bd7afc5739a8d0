"""`small_launcher.py SCRIPT [ARGS...]`: starts ranks much as torchrun does, without the cost of importing torch."""

import os
import subprocess
import sys


def run_ranks(restart):
    """Returns whether all have succeeded. After the first failure, the others are killed."""
    local_size = int(os.environ.get("NPROC_PER_NODE", 2))
    first = int(os.environ.get("NODE_RANK", 0)) * local_size
    size = int(os.environ.get("NNODES", 1)) * local_size
    ranks = {}
    for local in range(local_size):
        env = {
            "RANK": first + local,
            "LOCAL_RANK": local,
            "WORLD_SIZE": size,
            "TORCHELASTIC_RESTART_COUNT": restart,
        }
        env = os.environ | {name: str(value) for name, value in env.items()}
        rank = subprocess.Popen([sys.executable, *sys.argv[1:]], env=env)
        ranks[rank.pid] = rank
    while ranks:
        ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        if ranks.pop(ended.si_pid).wait():
            for rank in ranks.values():
                rank.kill()
                rank.wait()
            return False
    return True


tries = 1 + int(os.environ.get("INNER_RESTARTS", 0))
sys.exit(0 if any(map(run_ranks, range(tries))) else 1)
