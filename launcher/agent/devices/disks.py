"""How much room this host's file systems have. Each look-up blocks for ever on a dead mount."""

from __future__ import annotations

import os
import re
import resource
from typing import Any, NamedTuple

import psutil

from launcher.common import debuglog

_MOST_MOUNTS = 64
_LITTLE_ROOM = 64 << 20
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")


class Mount(NamedTuple):
    """One mounted file system."""

    point: str
    kind: str
    is_writable: bool


def describe_write(path: str) -> dict[str, Any]:
    """The file system that the path is on, or would be on, and the size of the file if there is one."""
    nearest = real = os.path.realpath(path)
    while not os.path.exists(nearest):
        nearest = os.path.dirname(nearest)
    above = [mount for mount in _mounts() if f"{real}/".startswith(os.path.join(mount.point, ""))]
    mount = max(above, key=lambda each: len(each.point), default=Mount(nearest, "", True))
    size = os.path.getsize(real) if os.path.isfile(real) else None
    return {"path": path, "exists": nearest == real, "size": size, "disk": _room(mount, nearest)}


def writable_mounts() -> list[Mount]:
    """Those that a job may write to. Asking an automounter would mount things."""
    return [
        mount
        for mount in _mounts()
        if mount.is_writable
        and mount.kind != "autofs"
        and (mount.point == "/dev/shm" or not f"{mount.point}/".startswith(_SYSTEM_FOLDERS))
    ][:_MOST_MOUNTS]


def if_full(mount: Mount) -> dict[str, Any] | None:
    room = _room(mount, mount.point)
    if room["lacks"] and os.path.isdir(mount.point):
        return room
    return None


def size_limit(pid: int) -> dict[str, Any] | None:
    """A worker's `ulimit -f`. If it is gone, the one that it inherited."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    with debuglog.suppress(psutil.Error, AttributeError):
        limit = psutil.Process(pid).rlimit(resource.RLIMIT_FSIZE)[0]
    if limit == resource.RLIM_INFINITY:
        return None
    return {"size": limit}


def _room(mount: Mount, path: str) -> dict[str, Any]:
    status = os.statvfs(path)
    total = status.f_blocks * status.f_frsize
    free = status.f_bavail * status.f_frsize
    lacks = ""
    if total and free <= min(total / 100, _LITTLE_ROOM):
        lacks = "space"
    elif status.f_files and not status.f_favail:
        lacks = "inodes"
    room = {"total": total, "free": free, "inodes": status.f_files, "lacks": lacks}
    return {"mount": mount.point, "kind": mount.kind, **room}


def _mounts() -> list[Mount]:
    """Of several at one mount point, only the last, which hides the others."""
    found = {}
    with debuglog.suppress(OSError), open("/proc/self/mounts", errors="surrogateescape") as table:
        for line in table:
            _, escaped, kind, options, *_ = line.split(" ")
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), escaped)
            found[point] = Mount(point, kind, "rw" in options.split(","))
    return list(found.values())
