"""Noticing that the job's disk, /dev/shm or the memory is nearly used up."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from launcher.agent import system
from launcher.common import debuglog
from launcher.protocol import Shortage

_LEAST_SHARE = 0.05
_ALWAYS_ENOUGH = 5 << 30  # a twentieth of a large file server is still plenty


class Supply(NamedTuple):
    """How many bytes of one disk, or under one memory limit, are free."""

    resource: str
    name: str
    free: int
    total: int


class ShortageWatch:
    """Tells of each shortage once, and again only after there has been twice the room."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def news(self, supplies: Iterable[Supply]) -> list[Shortage]:
        found = []
        for each in supplies:
            least = min(each.total * _LEAST_SHARE, _ALWAYS_ENOUGH)
            if each.free >= 2 * least:
                self._told.discard(each.name)
            elif each.free < least and each.name not in self._told:
                self._told.add(each.name)
                left = f"{each.free >> 20:,} of {each.total >> 20:,} MiB are free"
                found.append(Shortage(each.resource, f"{each.name} is nearly full: {left}"))
        return found


def memory_supplies() -> list[Supply]:
    meminfo = system.read("/proc/meminfo")
    free, total = (1024 * _field(f"{name}:", meminfo) for name in ("MemAvailable", "MemTotal"))
    supplies = [Supply("memory", "the memory", free, total)]
    if limits := [(room, limit) for room, limit in _cgroup_limits() if limit < total]:
        supplies.append(Supply("memory", "the memory that the job's cgroup allows", *min(limits)))
    return supplies


def read_supplies(folder: str) -> list[Supply]:
    """Blocks for ever if the folder is on a dead mount."""
    supplies = memory_supplies()
    for resource, name, path in (
        ("disk", f"the disk of {folder}", folder),
        ("memory", "/dev/shm", "/dev/shm"),
    ):
        with debuglog.suppress(OSError):
            room = os.statvfs(path)
            if not room.f_flag & os.ST_RDONLY:  # as a container's image, which is full by design
                supplies.append(
                    Supply(resource, name, room.f_bavail * room.f_frsize, room.f_blocks * room.f_frsize)
                )
    return supplies


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The free and the allowed bytes under each limit. Cached files do not count, since the kernel drops those."""
    for line in system.read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        if controllers:
            limit_file, *used = ("memory.limit_in_bytes", "total_rss", "total_shmem")
        else:
            limit_file, *used = ("memory.max", "anon", "shmem")
        parts = path.rstrip("/").split("/")
        for depth in range(len(parts)):
            folder = f"/sys/fs/cgroup/{controllers}" + "/".join(parts[: depth + 1])
            if (limit := system.read(f"{folder}/{limit_file}")).isdecimal():
                stat = system.read(f"{folder}/memory.stat")
                yield max(0, int(limit) - sum(_field(name, stat) for name in used)), int(limit)


def _field(name: str, text: str) -> int:
    found = re.search(rf"(?m)^{name}\s+(\d+)", text)
    if found:
        return int(found[1])
    return 0
