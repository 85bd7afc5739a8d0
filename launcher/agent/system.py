"""What the kernel tells and offers beyond psutil. Off Linux, each falls back on something weaker."""

from __future__ import annotations

import ctypes
import os
import signal
import sys

from launcher.common import debuglog
from launcher.common.identity import boot_id as boot_id
from launcher.common.identity import namespace as namespace
from launcher.common.identity import read as read

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """Makes orphaned descendants our children, so that no double fork or new session gets away."""
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        print("cannot become a subreaper: daemonised children will be missed", file=sys.stderr)


def disregard(*signums: signal.Signals) -> None:
    """A handler, where SIG_IGN would be inherited by the workers."""
    for signum in signums:
        signal.signal(signum, lambda *_: None)


def reap() -> tuple[list[tuple[int, int, int]], bool]:
    """Each dead child's pid, exit code and peak memory, and whether any child remains."""
    dead: list[tuple[int, int, int]] = []
    while True:
        try:
            pid, status, usage = os.wait4(-1, os.WNOHANG)
        except ChildProcessError:
            debuglog.passed_over()
            return dead, False
        if pid == 0:
            return dead, True
        peak_memory = usage.ru_maxrss
        if sys.platform == "linux":  # it counts in KiB
            peak_memory *= 1024
        dead.append((pid, os.waitstatus_to_exitcode(status), peak_memory))


def machine_id() -> str:
    """Equal for two names of one machine; different for containers with their own networks."""
    return f"{os.uname().nodename} {boot_id()} {namespace('net')}"


def as_local(text: str) -> str:
    """What this host's locale cannot spell is passed on as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        debuglog.passed_over()
        return os.fsdecode(text.encode("utf-8", "surrogateescape"))
    return text
