"""The small process above the agent. Whichever of the two outlives the other does the teardown."""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import time
from collections.abc import Callable

import psutil

from launcher.agent import system
from launcher.agent.processes import procs
from launcher.agent.processes.registry import Registration
from launcher.agent.processes.teardown import Teardown
from launcher.common import debuglog
from launcher.common.timing import BEAT_INTERVAL, RunningClock
from launcher.protocol import Open

# What the agent writes to its keeper.
HEARTBEAT = b"."
GPU_WORKERS_STARTED = b"g"
_FOR_THE_WORKERS = (signal.SIGUSR1, signal.SIGUSR2)


def keep(request: Open, registration: Registration, agent: Callable[[int], None]) -> None:
    """Runs `agent` in a child, which is handed a socket on which to show that it is not frozen."""
    _shed_inherited_children()
    system.become_subreaper()
    system.disregard(signal.SIGHUP, signal.SIGINT, *_FOR_THE_WORKERS)
    registration.open()
    ours, theirs = (end.detach() for end in socket.socketpair())
    gc.freeze()  # a collection would copy all the memory that the two processes share
    pid = os.fork()
    if pid == 0:
        os.close(ours)
        if "SLURM_STEP_ID" in os.environ:
            os.setpgid(0, 0)  # Slurm may signal the keeper's group, which the agent would take for everyone
        agent(theirs)
        os._exit(0)
    os.close(theirs)
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)  # the stream must close when the agent dies
    os.dup2(null, 1)
    child = psutil.Process(pid)
    signal.signal(signal.SIGTERM, lambda *_: procs.send(child, signal.SIGTERM))
    for signum in _FOR_THE_WORKERS:
        signal.signal(signum, lambda signum, _: _tell(ours, signum))

    uses_gpus = _watch(ours, request.peer_timeout + BEAT_INTERVAL)
    procs.send(child, signal.SIGKILL)
    _await_death(pid)
    survivors = []
    if system.reap()[1]:
        table = procs.Table()
        first = [trainer for worker in table.children(psutil.Process()) for trainer in table.trainers(worker)]
        survivors = Teardown(procs.descendants, first, request.grace, uses_gpus=uses_gpus).run().survivors
        system.reap()
    if not survivors:
        registration.remove()


def _tell(agent: int, signum: int) -> None:
    with debuglog.suppress(OSError):
        os.write(agent, bytes([signum]))


def _shed_inherited_children() -> None:
    """What a login script or `--setup` left in the background is not the job's, so it must not be below us."""
    if system.reap()[1] and (pid := os.fork()):
        os.close(0)
        os.close(1)
        for signum in (*_FOR_THE_WORKERS, signal.SIGTERM):  # Slurm may signal this top process alone
            signal.signal(signum, lambda signum, _: os.kill(pid, signum))
        os.waitpid(pid, 0)
        os._exit(0)


def _watch(agent: int, limit: float) -> bool:
    """Waits until the agent is dead or frozen. Returns whether it had started GPU workers."""
    clock = RunningClock()
    uses_gpus = False
    heard = clock.now()
    while clock.now() - heard < limit:
        if select.select([agent], [], [], BEAT_INTERVAL * 1.2)[0]:
            try:
                beats = os.read(agent, 4096)
            except OSError:
                debuglog.passed_over()
                break
            if not beats:
                break
            uses_gpus |= GPU_WORKERS_STARTED in beats
            heard = clock.now()
    return uses_gpus


def _await_death(pid: int) -> None:
    """The agent's children become ours only once it is dead. It may be stuck in the kernel, though."""
    deadline = time.monotonic() + 2
    while os.waitpid(pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
        time.sleep(0.002)
