"""Cheap jobs for `launch watch`. A process with rank variables counts as a rank, so most need no torch."""

import shlex
import sys

from support import WORKERS, until

SMALL_LAUNCHER = [sys.executable, str(WORKERS / "small_launcher.py")]
IN_A_SCRIPT = shlex.join(SMALL_LAUNCHER)
RANK = """
import json, os, signal, sys, time
rank = int(os.environ["RANK"])
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
def put(name, text=""):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(name, "w") as file:
        file.write(text)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.05)
def join():
    import torch.distributed as dist
    store = f"file://{os.getcwd()}/store{os.getppid()}-{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    dist.init_process_group("gloo", store, rank=rank, world_size=int(os.environ["WORLD_SIZE"]))
"""
WAITS = 'say("up", rank); wait_for("finish")'
SAVES_WHEN_STOPPED = """
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.5 * rank)
    put(f"saved{rank}")
    sys.exit()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
say("up", rank, *sys.argv[1:])
"--resume" in sys.argv or wait_for("finish")
"""


def ranks_that(box, code, name="x.py"):
    """Writes a script, and returns the command that runs it in each rank."""
    box.write(name, RANK + code)
    return [*SMALL_LAUNCHER, name]


def await_states(box, run, states, *options):
    """Returns `launch status --json`, once the ranks are in these states."""
    seen = []

    def has_them():
        seen[:] = [box.run("status", run, "--json", *options).json]
        return [each["state"] for each in seen[0]["ranks"]] == states

    until(has_them, what=lambda: seen)
    return seen[0]


def names_in(box, pattern):
    return sorted(path.name for path in box.work.glob(pattern))
