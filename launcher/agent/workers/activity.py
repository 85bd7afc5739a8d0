"""What the kernel says about a worker: what it is busy with, and what may have killed it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from launcher.agent import system
from launcher.agent.workers import usage
from launcher.common import debuglog

# Kernel functions in which a thread waits for a file, a pipe or a socket.
_WAITING_FOR_IO = re.compile(
    r"pipe|fifo|partner|sk_wait|wait_woken|unix_stream|tcp_|inet_|io_sched|folio|nfs|rpc|fuse"
)
_FEW_BYTES = 64 << 10


class Reading(NamedTuple):
    """A process's use of CPU and I/O so far, and its state."""

    cpu: float
    io: int
    state: str
    ours: Sequence[int]


def take_reading(process: psutil.Process, ours: Sequence[int] = ()) -> Reading:
    """`ours` are threads whose work does not count, such as the probe's."""
    cpu = 0.0
    io = 0
    state = ""
    with debuglog.suppress(psutil.Error, AttributeError):
        state = process.status()
        cpu = sum(process.cpu_times()[:2])
        counters = process.io_counters()
        io = counters.read_chars + counters.write_chars
    extra = usage.total(filter(None, (usage.of_thread(process.pid, thread) for thread in ours)))
    return Reading(cpu - extra.cpu, io - extra.bytes, state, ours)


def activity(process: psutil.Process, before: Reading, seconds: float) -> str:
    now = take_reading(process, before.ours)
    if now.state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
        return "stopped"
    if psutil.STATUS_DISK_SLEEP in (before.state, now.state) or now.io - before.io > _FEW_BYTES:
        return "doing I/O"
    if now.state == before.state == psutil.STATUS_RUNNING or now.cpu - before.cpu > seconds * 0.6:
        return "computing"
    return "doing I/O" if _WAITING_FOR_IO.search(system.read(f"/proc/{process.pid}/wchan")) else "asleep"


def oom_kills() -> dict[str, int]:
    """The kernel's counts, for our own cgroup and for the whole host."""
    files = {"host": "/proc/vmstat"}
    for line in system.read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "memory":
            files["cgroup"] = f"/sys/fs/cgroup/memory{path}/memory.oom_control"
        elif not controllers:
            files.setdefault("cgroup", f"/sys/fs/cgroup{path}/memory.events")
    counts = {scope: re.search(r"\noom_kill (\d+)", system.read(file)) for scope, file in files.items()}
    return {scope: int(match[1]) for scope, match in counts.items() if match}


def memory_evidence(oom_kills_before: dict[str, int]) -> dict[str, Any]:
    now = oom_kills()
    evidence: dict[str, Any] = {
        "oom_kills": {scope: now[scope] - n for scope, n in oom_kills_before.items() if scope in now}
    }
    with debuglog.suppress(OSError):
        shm = os.statvfs("/dev/shm")
        evidence["shm"] = {"total": shm.f_blocks * shm.f_frsize, "free": shm.f_bavail * shm.f_frsize}
    return evidence
