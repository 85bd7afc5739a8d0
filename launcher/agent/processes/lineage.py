"""A process's place below the agent, and the end of one that is not the agent's own child."""

from __future__ import annotations

import os

import psutil

from launcher.agent import system
from launcher.agent.processes import procs
from launcher.common import debuglog

_MOST_ANCESTORS = 256
# In /proc/PID/stat, counted from the field after the program's name.
_FLAGS = 6
_EXIT_STATUS = 49
_IS_EXITING = 0x4


def up_to_the_agent(parent: int) -> list[psutil.Process] | None:
    """A process's parent and its further ancestors below the agent. None if they do not lead to the agent.

    Those that have ended meanwhile are left out, with all above them.
    """
    ancestors: list[psutil.Process] = []
    pid = parent
    with debuglog.suppress(psutil.NoSuchProcess):
        while pid != os.getpid():
            if pid <= 1 or len(ancestors) >= _MOST_ANCESTORS:
                return None
            ancestors.append(psutil.Process(pid))
            pid = ancestors[-1].ppid()
    return ancestors


def ancestors_of(process: psutil.Process) -> list[psutil.Process]:
    """Those below the agent, its parent first."""
    with debuglog.suppress(psutil.NoSuchProcess):
        return up_to_the_agent(process.ppid()) or []
    return []


def exit_of(process: psutil.Process | None) -> tuple[bool, int | None]:
    """Whether the process has ended, and its exit code. That can be read only until its parent has collected it."""
    if process is None:
        return True, None
    fields = system.read(f"/proc/{process.pid}/stat").rpartition(")")[2].split()
    if len(fields) > _EXIT_STATUS and int(fields[_FLAGS]) & _IS_EXITING and process.is_running():
        return True, os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
    return not procs.is_alive(process), None
