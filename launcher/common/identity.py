"""Telling from another process, and at a later time, whether a process still exists."""

from __future__ import annotations

import os
import sys
from typing import TypedDict

from launcher.common import debuglog


class ProcessIdentity(TypedDict):
    """Names one process for good, even after a reboot or the reuse of its pid."""

    hostname: str
    boot: str
    pid_namespace: str
    pid: int
    started: float | None
    cgroup: str
    slurm_job: str | None


def of_this_process() -> ProcessIdentity:
    return ProcessIdentity(
        hostname=os.uname().nodename,
        boot=boot_id(),
        pid_namespace=namespace("pid"),
        pid=os.getpid(),
        started=start_time(os.getpid()),
        cgroup=read("/proc/self/cgroup"),
        slurm_job=os.environ.get("SLURM_JOB_ID"),
    )


def is_alive(process: ProcessIdentity, may_be_elsewhere: bool) -> bool | None:
    """Whether the process exists; None if that cannot be told from here.

    `may_be_elsewhere` says that it may live in another container on this machine. Without that, other pids than
    its own mean that the machine or the container has been restarted.
    """
    if sys.platform != "linux":
        if _has_pid(process["pid"]):
            return None
        return False
    if process["boot"] != boot_id():  # one name may lead to several machines
        if process["hostname"] == os.uname().nodename:
            return False
        return None
    if process["pid_namespace"] != namespace("pid"):
        if may_be_elsewhere:
            return None
        return False
    return start_time(process["pid"]) == process["started"] and state_of(process["pid"]) not in ("Z", "")


def start_time(pid: int) -> float | None:
    """With the pid, a process's identity. Counted from boot, so the wall clock cannot move it."""
    fields = _stat(pid)
    if not fields:
        return None
    return int(fields[19]) / os.sysconf("SC_CLK_TCK")


def state_of(pid: int) -> str:
    """The kernel's letter, such as T for a suspended process; empty where that is not known."""
    return "".join(_stat(pid)[:1])


def boot_id() -> str:
    return read("/proc/sys/kernel/random/boot_id")


def namespace(kind: str) -> str:
    with debuglog.suppress(OSError):
        return os.readlink(f"/proc/self/ns/{kind}")
    return ""


def read(path: str) -> str:
    """The start of a small file, such as those in /proc; empty if it cannot be read."""
    with debuglog.suppress(OSError), open(path, "rb") as file:
        return file.read(1 << 16).decode(errors="replace").strip()
    return ""


def _stat(pid: int) -> list[str]:
    return read(f"/proc/{pid}/stat").rpartition(")")[2].split()


def _has_pid(pid: int) -> bool:
    with debuglog.suppress(OSError):
        os.kill(pid, 0)
        return True
    return False
