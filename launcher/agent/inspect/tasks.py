"""What /proc says about a process or one of its threads: its state, its command and its children."""

from __future__ import annotations

import os
import re
import time

import psutil

from launcher.agent import system
from launcher.common import debuglog

_SAMPLES = 5
_SAMPLE_PAUSE = 0.01
_MOST_DESCENDANTS = 256
_LONGEST_COMMAND = 100
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "busybox")
# What follows each of these may be a secret, and a command goes into the run's record.
_BEFORE_SECRET = re.compile(
    r"""(?ix) ( (?:token|password|passwd|secret|key|authorization) [\w-]* (?:=|:\s?(?:bearer\s|basic\s)?)
              | --[\w-]* (?:token|password|passwd|secret|key|user) \s
              | \s-u\s(?=\S+:) | ://(?=[^\s/]+@) | \?(?=\w+=) ) [^\s@]+"""
)


def state(pid: int, tid: int) -> str:
    """The kernel's letter; empty if the thread is gone."""
    return system.read(f"/proc/{pid}/task/{tid}/stat").rpartition(")")[2][1:2]


def is_alive(pid: int) -> bool:
    return state(pid, pid) not in ("", "Z", "X")


def activity(pid: int, tid: int, is_blocked: bool, watch: bool = True) -> str:
    """In the words that are used for a rank. `watch` takes a moment, so that one that polls counts as asleep."""
    seen = state(pid, tid)
    for _ in range(_SAMPLES - 1 if watch else 0):
        time.sleep(_SAMPLE_PAUSE)
        seen += state(pid, tid)
    if seen[-1:] in ("", "Z", "X", "T", "t"):
        if seen[-1:] in ("T", "t"):
            return "stopped"
        return ""
    if is_blocked or "D" in seen:
        return "doing I/O"
    if 2 * seen.count("R") > len(seen):
        return "computing"
    return "asleep"


def switches(pid: int) -> str:
    """Stays the same for as long as the main thread sleeps on; empty while it runs."""
    status = system.read(f"/proc/{pid}/status")
    if "\tR (running)" in status:
        return ""
    return " ".join(re.findall(r"ctxt_switches:\s+(\d+)", status))


def children(pid: int) -> list[int]:
    """The living ones, oldest first."""
    found: list[int] = []
    with debuglog.suppress(OSError, psutil.Error):
        if os.path.exists(f"/proc/{pid}/task/{pid}/children"):
            for tid in os.listdir(f"/proc/{pid}/task"):
                found += map(int, system.read(f"/proc/{pid}/task/{tid}/children").split())
        else:  # not every kernel has that file
            found = [child.pid for child in psutil.Process(pid).children()]
    return list(filter(is_alive, found[:_MOST_DESCENDANTS]))


def descendants(pid: int) -> list[int]:
    """Parents before their children."""
    found = children(pid)
    for each in found:
        if len(found) < _MOST_DESCENDANTS:
            found += children(each)
    return found[:_MOST_DESCENDANTS]


def program(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        debuglog.passed_over()
        return ""


def is_python(pid: int) -> bool:
    return os.path.basename(program(pid)).lower().startswith("python")


def is_shell(pid: int) -> bool:
    return os.path.basename(program(pid)) in _SHELLS


def command(pid: int) -> str:
    """Short, on one line, and without what looks like a password or a token."""
    first, _, rest = system.read(f"/proc/{pid}/cmdline").partition("\0")
    if " " not in first:
        first = os.path.basename(first)
    words = f"{first} {rest}".replace("\0", " ").split()
    text = _BEFORE_SECRET.sub(r"\1***", " ".join(words)[:1000]) or system.read(f"/proc/{pid}/comm")
    if len(text) <= _LONGEST_COMMAND:
        return text
    return text[: _LONGEST_COMMAND - 3] + "..."


def name(pid: int) -> str:
    """Its command, unless that is only its parent's or multiprocessing's."""
    line = system.read(f"/proc/{pid}/cmdline")
    parent = "".join(system.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[1:2])
    if system.read(f"/proc/{pid}/comm") == "pt_data_worker":  # torch does not say which one
        return "a DataLoader worker"
    if line and line == system.read(f"/proc/{parent}/cmdline") and is_python(pid):
        return "a forked child"
    if started := re.search(r"\0-c\0from multiprocessing\.(spawn|forkserver|resource_tracker) ", line):
        if started[1] == "spawn":
            return "a spawned child"
        return f"multiprocessing's {started[1]}"
    return f"`{command(pid)}`"
