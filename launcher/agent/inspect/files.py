"""Naming the file, pipe or socket of a system call.

Only /proc is read. The file itself is never opened or asked about, since its server may be dead.
"""

from __future__ import annotations

import itertools
import os
import re
import socket
import struct
from collections.abc import Iterator
from typing import Any

from launcher.agent import system
from launcher.agent.inspect.syscalls import Call
from launcher.common import debuglog

BlockedOn = dict[str, Any]
"""The fields of `diagnosis.surroundings.BlockedOn`."""

_MOST_LINES = 100_000
_MOST_DESCRIPTORS = 4096
_CONNECTING, _LISTENING = "02", "0A"
# A wait for the GPU, or for one of the process's own threads, is no wait for a file.
_NOT_FILES = ("anon_inode:", "/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/infiniband/", "/memfd:")


def blocked_on(pid: int, call: Call) -> BlockedOn | None:
    """None also if the call waits for several different things at once."""
    if call.path:
        return {"action": call.action, "kind": "file", "name": call.path}
    found = [each for fd, action in call.descriptors[:8] if (each := _describe(pid, fd, action))]
    # Event loops also watch a nameless pipe or socket, through which they are woken.
    found = [each for each in found if each["name"]] or found
    is_one = found and len(call.descriptors) <= 8 and all(each == found[0] for each in found)
    if is_one:
        return found[0]
    return None


def target(pid: int, fd: int | str) -> str:
    """A path, or such as `pipe:[123]`; empty if it is closed."""
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        debuglog.passed_over()
        return ""


def has_other_end(pid: int, pipes: dict[str, str]) -> bool:
    """Whether the process could end a wait on one of these pipes, each given with what is being done to it."""
    with debuglog.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
            if action := pipes.get(target(pid, fd)):
                flags = re.search(r"flags:\s+(\d+)", system.read(f"/proc/{pid}/fdinfo/{fd}"))
                if flags and int(flags[1], 8) & 3 != (os.O_RDONLY if action == "read" else os.O_WRONLY):
                    return True
    return False


def _describe(pid: int, fd: int, action: str) -> BlockedOn | None:
    name = target(pid, fd)
    if not name or name.startswith(_NOT_FILES):
        return None
    if name.startswith("pipe:"):
        return {"action": action, "kind": "pipe", "name": {0: "stdin", 1: "stdout", 2: "stderr"}.get(fd, "")}
    if name.startswith("socket:"):
        return _socket(pid, name[len("socket:[") : -1], action)
    holder = {}
    if action == "lock":
        holder = {"holder_pid": _lock_holder(pid, fd)}
    return {"action": action, "kind": "file", "name": name, **holder}


def _socket(pid: int, inode: str, action: str) -> BlockedOn | None:
    for table in ("tcp", "tcp6", "udp", "udp6"):
        for row in _rows(f"/proc/{pid}/net/{table}", inode):
            if row[9:10] == [inode]:
                action = {_CONNECTING: "connect", _LISTENING: "accept"}.get(row[3], action)
                address = _address(row[1] if action == "accept" else row[2])
                return {"action": action, "kind": table[:3], "name": address}
    for row in _rows(f"/proc/{pid}/net/unix", inode):
        if row[6:7] == [inode]:
            return {"action": action, "kind": "unix", "name": " ".join(row[7:])}
    return None


def _address(field: str) -> str:
    """From the kernel's `0100007F:1F90`; empty for a socket that has no peer."""
    digits, _, port = field.partition(":")
    packed = b"".join(struct.pack("I", int(digits[at : at + 8], 16)) for at in range(0, len(digits), 8))
    host = socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)
    if "." in host:
        host = host.removeprefix("::ffff:")
    else:
        host = f"[{host}]"
    if int(port, 16):
        return f"{host}:{int(port, 16)}"
    return ""


def _lock_holder(pid: int, fd: int) -> int | None:
    """In /proc/locks, the requests that a lock holds up follow it, under its number and with an arrow."""
    inode = re.search(r"(?m)^ino:\s+(\d+)", system.read(f"/proc/{pid}/fdinfo/{fd}"))
    holders = {}
    for row in _rows("/proc/locks", f":{inode[1]} " if inode else ""):
        if row[1] != "->":
            holders[row[0]] = int(row[4])
        elif row[5] == str(pid) and holders.get(row[0], 0) > 0:
            return holders[row[0]]
    return None


def _rows(path: str, text: str) -> Iterator[list[str]]:
    with debuglog.suppress(OSError), open(path, errors="replace") as file:
        yield from (line.split() for line in itertools.islice(file, _MOST_LINES) if text in line)
