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


def up_to_the_agent(process: psutil.Process | None) -> list[psutil.Process] | None:
    """The process's ancestors below the agent, its parent first. None if it is not below the agent."""
    ancestors: list[psutil.Process] = []
    with debuglog.suppress(psutil.Error):
        while process and len(ancestors) < _MOST_ANCESTORS:
            if process.ppid() == os.getpid():
                return ancestors
            process = process.parent()
            if process:
                ancestors.append(process)
        if ancestors:
            return None
    return ancestors  # it has ended since it called, and its hook has checked that it was below


def exit_of(process: psutil.Process | None) -> tuple[bool, int | None]:
    """Whether the process has ended, and its exit code. That can be read only until its parent has collected it."""
    if process is None:
        return True, None
    fields = system.read(f"/proc/{process.pid}/stat").rpartition(")")[2].split()
    if len(fields) > _EXIT_STATUS and int(fields[_FLAGS]) & _IS_EXITING and process.is_running():
        return True, os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))
    return not procs.is_alive(process), None
