"""Finding, telling apart and describing processes."""

from __future__ import annotations

import functools
import os
import shlex
import time
from collections.abc import Collection, Iterable

import psutil

from launcher.agent import system
from launcher.common import debuglog, identity
from launcher.protocol import ProcessInfo

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


def start_time(pid: int) -> float | None:
    """With the pid, a process's identity."""
    try:
        if psutil.LINUX:
            return identity.start_time(pid)
        return psutil.Process(pid).create_time()
    except psutil.Error:
        debuglog.passed_over()
        return None


def find(pid: int, started: float | None = None) -> psutil.Process | None:
    """The living process with this pid, and this start time if one is given."""
    try:
        process = psutil.Process(pid)
    except psutil.Error:
        debuglog.passed_over()
        return None
    if is_alive(process) and started in (None, start_time(pid)):
        return process
    return None


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie once its main thread is gone, though others may still hold a GPU.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        debuglog.passed_over()
        return False


class Births:
    """Tells whether this host has started any process, so that an idle one's table need not be read again."""

    def __init__(self) -> None:
        self._newest: list[str] = []
        self._pids: set[int] = set()

    def any_new(self) -> bool:
        """Since the last call. Threads, and processes that are gone again, do not count."""
        before, self._newest = self._newest, system.read("/proc/sys/kernel/ns_last_pid").split()
        if self._newest and self._newest == before:
            return False
        known, self._pids = self._pids, set(psutil.pids())
        return not self._pids <= known


def descendants(spare: Collection[int] = ()) -> list[psutil.Process]:
    """All below this process, but for those in `spare` and below them."""
    found = []
    spared = set(spare)
    with debuglog.suppress(psutil.Error):
        for each in psutil.Process().children(recursive=True):  # parents come before their children
            with debuglog.suppress(psutil.Error):
                if each.pid in spared or (spared and each.ppid() in spared):
                    spared.add(each.pid)
                elif is_alive(each):
                    found.append(each)
    return found


def send(process: psutil.Process, signum: int) -> None:
    """psutil checks first that the pid has not been reused."""
    with debuglog.suppress(psutil.Error):
        process.send_signal(signum)


def handles(process: psutil.Process, signum: int) -> bool:
    return _is_in_mask(process, "SigCgt:", signum)


def ignores(process: psutil.Process, signum: int) -> bool:
    return _is_in_mask(process, "SigIgn:", signum)


def _is_in_mask(process: psutil.Process, mask: str, signum: int) -> bool:
    for line in system.read(f"/proc/{process.pid}/status").splitlines():
        if line.startswith(mask):
            return bool(int(line.split()[1], 16) >> (signum - 1) & 1)
    return False


def descriptor(process: psutil.Process, fd: int) -> str:
    """What that descriptor leads to, such as `pipe:[123]`."""
    with debuglog.suppress(OSError):
        return os.readlink(f"/proc/{process.pid}/fd/{fd}")
    return ""


def environment(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except (psutil.Error, OSError):
        debuglog.passed_over()
        return {}


class Table:
    """The process table, read once and only if needed: psutil would read it anew for each process's children."""

    @functools.cached_property
    def _offspring(self) -> dict[int, list[psutil.Process]]:
        offspring: dict[int, list[psutil.Process]] = {}
        for pid in psutil.pids():
            with debuglog.suppress(psutil.Error):
                process = psutil.Process(pid)
                offspring.setdefault(process.ppid(), []).append(process)
        return offspring

    def children(self, process: psutil.Process) -> list[psutil.Process]:
        found = self._offspring.get(process.pid, [])
        # If it lives even after the reading, its pid was not someone else's during it.
        if found and is_alive(process):
            return list(filter(is_alive, found))
        return []

    def trainers(self, worker: psutil.Process) -> list[psutil.Process]:
        """The training process behind a worker that may be a wrapper, judged by the programs alone."""
        if pythons := self._topmost_pythons(worker):
            return pythons
        if is_shell(worker):
            return [worker, *self.children(worker)]
        return [worker]

    def _topmost_pythons(self, process: psutil.Process) -> list[psutil.Process]:
        if is_python(process):
            return [process]
        return [python for child in self.children(process) for python in self._topmost_pythons(child)]


def is_python(process: psutil.Process) -> bool:
    return _program(process).startswith(("python", "pypy"))


def is_shell(process: psutil.Process) -> bool:
    return _program(process) in _SHELLS


def _program(process: psutil.Process) -> str:
    try:
        return os.path.basename(process.exe()).lower()
    except psutil.Error:
        debuglog.passed_over()
        return ""


def command_line(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        debuglog.passed_over()
        return []


def command(process: psutil.Process) -> str:
    try:
        return (shlex.join(process.cmdline()) or process.name())[:300]
    except psutil.Error:
        debuglog.passed_over()
        return "?"


def describe(process: psutil.Process, state: str = "", reason: str = "") -> ProcessInfo:
    env = environment(process)
    uptime = system.read("/proc/uptime")
    now = float(uptime.split()[0]) if uptime else time.time()
    rank = env.get("LAUNCH_RANK", "").strip()  # padded in a forked worker
    if "LAUNCH_WATCH" in env:  # there it is the host's number
        rank = ""
    return ProcessInfo(
        pid=process.pid,
        run=env.get("LAUNCH_RUN_ID"),
        rank=int(rank) if rank.isdecimal() else None,
        age=round(max(0.0, now - (start_time(process.pid) or now)), 1),
        gpu=env.get("LAUNCH_GPU", "").strip() or None,
        command=command(process),
        state=state,
        reason=reason,
    )


def describe_all(processes: Iterable[psutil.Process]) -> list[ProcessInfo]:
    """Capped, so that a fork bomb cannot overflow a message."""
    return [describe(process) for process in list(processes)[:500]]
