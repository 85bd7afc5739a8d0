"""Telling which of a job's processes are still passing its output on, such as a `tee` or a `ts`."""

from __future__ import annotations

import time
from collections.abc import Sequence

import psutil

from launcher.agent import system
from launcher.agent.processes import procs
from launcher.common import debuglog

_IDLE_LIMIT = 2.0


class OutputFilters:
    """Finds the filters that a teardown should let finish, so that a failed worker's traceback gets through.

    A filter is a worker's descendant whose stdin is a pipe, and which has not loaded torch. It normally ends
    by itself when its input does. Filters are waited for while another process may still write to one of them,
    and then for as long as any of them reads or writes.
    """

    def __init__(self, trainers: Sequence[psutil.Process]) -> None:
        """`trainers` are the processes that were taken for the training, which may include filters."""
        fed = {procs.descriptor(trainer, fd) for trainer in trainers for fd in (1, 2)}
        # In `yes | python train.py`, it is the training that reads a pipe, and its SIGTERM must not wait.
        self._inputs = {
            each: "" for each in trainers if procs.is_python(each) and procs.descriptor(each, 0) not in fed
        }
        """Each process that has been looked at, with the pipe that it filters, if any."""
        self._traffic: dict[psutil.Process, int] = {}
        self._active_at = time.monotonic()

    def at_work(self, alive: Sequence[psutil.Process]) -> set[psutil.Process]:
        """Returns the filters among `alive`, or none once they have all been idle for too long."""
        for each in alive:
            if each not in self._inputs:
                self._inputs[each] = _filtered_pipe(each) or self._parents_input(each)
        filters = {each for each in alive if self._inputs[each]}
        if not filters:
            return filters
        pipes = {self._inputs[each] for each in filters}
        is_fed = any(
            procs.descriptor(each, fd) in pipes for each in alive if each not in filters for fd in (1, 2)
        )
        traffic = {each: _traffic(each) for each in filters}
        if is_fed or traffic != self._traffic:
            self._traffic, self._active_at = traffic, time.monotonic()
        if time.monotonic() - self._active_at < _IDLE_LIMIT:
            return filters
        return set()

    def _parents_input(self, process: psutil.Process) -> str:
        """The commands that a filter runs, such as `date` for each line, are part of it."""
        parent = _parent(process) if any(self._inputs.values()) else None
        if parent:
            return self._inputs.get(parent, "")
        return ""


def _filtered_pipe(process: psutil.Process) -> str:
    stdin = procs.descriptor(process, 0)
    is_filter = (
        stdin.startswith("pipe:") and "LAUNCH_RANK" in procs.environment(process) and not _has_torch(process)
    )
    if is_filter:
        return stdin
    return ""


def _has_torch(process: psutil.Process) -> bool:
    with debuglog.suppress(OSError), open(f"/proc/{process.pid}/maps", "rb") as maps:
        return any(b"/libtorch" in line for line in maps)
    return False


def _parent(process: psutil.Process) -> psutil.Process | None:
    with debuglog.suppress(psutil.Error):
        return process.parent()
    return None


def _traffic(process: psutil.Process) -> int:
    """The bytes that it has read and written so far."""
    lines = system.read(f"/proc/{process.pid}/io").splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("rchar:", "wchar:")))
