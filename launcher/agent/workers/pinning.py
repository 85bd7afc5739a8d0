"""Pinning workers to CPUs, for `--bind numa`. CPUs are written as in "0-7,16", and none leave a worker as it is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from launcher.common import debuglog


@contextlib.contextmanager
def inherited(cpus: str) -> Iterator[None]:
    """A process that this thread starts meanwhile is pinned from its first instruction, so its memory lies near."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, _numbers(cpus))
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def pin(pid: int, cpus: str) -> None:
    """For a process that runs already. Its main thread comes first, since new threads inherit from that."""
    if cpus:
        os.sched_setaffinity(pid, _numbers(cpus))
        for thread in os.listdir(f"/proc/{pid}/task"):
            with debuglog.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), _numbers(cpus))


def _numbers(cpus: str) -> set[int]:
    spans = [span.split("-") for span in cpus.split(",")]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
