"""Describing what is on a disk, and finding who has a file open."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Collection

from launcher import protocol as p
from launcher.common import debuglog

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_KINDS = {stat.S_IFREG: "file", stat.S_IFLNK: "link", stat.S_IFDIR: "folder"}


def entry_of(path: str, real_path: str, status: os.stat_result, link: str | None) -> p.FileEntry | None:
    """None for a socket, pipe or device."""
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    if kind is None:
        return None
    is_file = kind == "file"
    return p.FileEntry(
        path=path,
        kind=kind,
        size=status.st_size if is_file else 0,
        mtime_ns=status.st_mtime_ns,
        mode=status.st_mode & 0o777,
        link=link,
        stamp=stamp_of(real_path, status) if is_file else f"{kind}:{link or ''}",
    )


def stamp_of(path: str, status: os.stat_result) -> str:
    """Names one state of one file. Stamps are only ever compared for equality, so no clock needs to be right."""
    numbers = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return "-".join([disk_of(os.path.dirname(path) or "."), *map(str, numbers)])


def disk_of(path: str) -> str:
    """Names a file system. Unlike its device number, this is the same on every host that has it mounted."""
    return f"{os.statvfs(path).f_fsid:x}"


def is_on_disk(stamp: str, disk: str) -> bool:
    return stamp.startswith(f"{disk}-")


def is_environment(folder: str) -> bool:
    """Whether this is a virtual or conda environment, which works only at the path where it was made."""
    return any(os.path.lexists(os.path.join(folder, mark)) for mark in _ENVIRONMENT_MARKS)


def is_never_output(name: str) -> bool:
    """Whether a file or folder of this name is git's, Python's or our own, and so no result of a job."""
    return name in (".git", "__pycache__", p.ASIDE_FOLDER) or name.startswith(p.PART_PREFIX)


def writers_of(paths: Collection[str]) -> dict[str, int]:
    """Those of the paths that a process has open for writing, each with that process's pid."""
    wanted = {os.path.realpath(path): path for path in paths}
    found = {}
    if wanted:
        for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
            with debuglog.suppress(OSError):
                path = wanted.get(os.readlink(descriptor))
                if path and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                    found[path] = int(descriptor.split("/")[2])
    return found


def is_inside(path: str, folder: str) -> bool:
    """Whether a normalised path is that folder, or lies below it."""
    return f"{path}/".startswith(folder.rstrip("/") + "/")


def parents_of(path: str) -> list[str]:
    """The folders above a normalised path, the outermost first."""
    parts = path.split("/")
    return list(filter(None, ("/".join(parts[:count]) for count in range(1, len(parts)))))


def shape_of(path: str) -> str:
    """Equal for paths that differ only in their numbers, as those of shards and of successive saves do."""
    return re.sub(r"\d+", "0", path)


def matches_of(pattern: str, folder: str) -> list[str]:
    """The paths that a name or a shell pattern means, starting from `folder`."""
    path = os.path.normpath(os.path.expanduser(pattern))
    if os.path.lexists(os.path.join(folder, path)):
        return [path]
    start = "" if os.path.isabs(path) else os.path.join(folder, "")
    found = (each[len(start) :] for each in glob.iglob(glob.escape(start) + path, recursive=True))
    return sorted(os.path.normpath(each) for each in found if not any(map(is_never_output, each.split("/"))))
