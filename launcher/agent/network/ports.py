"""Who holds a TCP port on this host."""

from __future__ import annotations

import os
import pwd
import re
from typing import Any, NamedTuple

import psutil

from launcher.agent.processes import procs
from launcher.common import debuglog

_LISTENING = "0A"
# Notebooks and dashboards, which often hold such ports, take their tokens on the command line.
_SECRET = re.compile(r"(?i)((?:token|secret|passw|key|auth)[\w.-]*[= ]+|://[^/\s:]*:)[^\s@]+")


class _Socket(NamedTuple):
    """A TCP socket, as the kernel lists it."""

    is_listening: bool
    inode: int
    """0 for a closed connection, which the kernel remembers for a minute."""
    uid: int


def find_holder(port: int) -> dict[str, Any] | None:
    """A listener if there is one, else a connection. Of another user's process only the user can be seen."""
    sockets = _sockets_on(port)
    if not sockets:
        return None
    held = max(sockets)
    if not held.inode:
        return {"port": port, "state": "closed"}
    holder: dict[str, Any] = {
        "port": port,
        "state": "listening" if held.is_listening else "connected",
        "user": _user(held.uid),
    }
    if process := _owner(held):
        info = procs.describe(process)
        command = _SECRET.sub(r"\1***", info["command"])
        holder |= {"pid": process.pid, "command": command, "run": info["run"], "rank": info["rank"]}
    return holder


def _sockets_on(port: int) -> list[_Socket]:
    """psutil's list of connections lacks their users."""
    found = []
    for name in ("tcp", "tcp6"):
        with debuglog.suppress(OSError), open(f"/proc/net/{name}") as table:
            for fields in map(str.split, table):
                if fields[1].endswith(f":{port:04X}"):
                    found.append(_Socket(fields[3] == _LISTENING, int(fields[9]), int(fields[7])))
    return found


def _owner(held: _Socket) -> psutil.Process | None:
    """Forked children, such as DataLoader workers, share their parent's sockets. The parent is the one to name."""
    owner = next((procs.find(pid) for pid in psutil.pids() if _has_open(pid, held)), None)
    with debuglog.suppress(psutil.Error):
        while owner and _has_open(owner.ppid(), held):
            owner = owner.parent()
    return owner


def _has_open(pid: int, held: _Socket) -> bool:
    with debuglog.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with debuglog.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}") == f"socket:[{held.inode}]":
                    return True
    return False


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        debuglog.passed_over()
        return str(uid)
