"""Which files lie under some paths, and whether any is still being written."""

from __future__ import annotations

import glob
import os
import stat
import time
from collections.abc import Collection, Iterator

from launcher import protocol as p
from launcher.common import debuglog

_NOT_A_JOBS_OUTPUT = ("__pycache__", ".git")


def list_files(request: p.ListFiles) -> p.FileList:
    """A path that is named is followed if it is a link. Links below it are listed as links."""
    files: dict[str, p.FileEntry] = {}
    missing = []
    for asked in request.paths:
        path = os.path.normpath(os.path.expanduser(asked))
        tops = (
            [path]
            if os.path.exists(path)
            else sorted(filter(os.path.exists, glob.glob(path, recursive=True)))
        )
        missing += [] if tops else [asked]
        for top in tops:
            name = (
                os.path.basename(os.path.abspath(top)) if os.path.isabs(top) or top.startswith("..") else top
            )
            for entry in _walk(top, name, os.stat(top), request.since):
                files[entry["path"]] = entry
                if len(files) > p.MOST_FILES:
                    raise OSError(f"{asked} holds more than {p.MOST_FILES:,} files")
    newest = max((each["mtime_ns"] for each in files.values()), default=0)
    return p.FileList(list(files.values()), missing, time.time() - newest / 1e9)


def _walk(path: str, name: str, status: os.stat_result, since: float | None) -> Iterator[p.FileEntry]:
    if stat.S_ISDIR(status.st_mode):
        for child in sorted(os.listdir(path)):
            if not (child.startswith(p.PART_PREFIX) or (since is not None and child in _NOT_A_JOBS_OUTPUT)):
                below = [os.path.normpath(os.path.join(each, child)) for each in (path, name)]
                with debuglog.suppress(FileNotFoundError):  # as an old checkpoint that has just been removed
                    yield from _walk(below[0], below[1], os.lstat(below[0]), since)
    elif stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and (
        since is None or status.st_mtime >= since
    ):
        link = os.readlink(path) if stat.S_ISLNK(status.st_mode) else None
        size, mode = status.st_size if link is None else 0, status.st_mode & 0o777
        yield p.FileEntry(path=path, name=name, size=size, mtime_ns=status.st_mtime_ns, mode=mode, link=link)


def has_writer(paths: Collection[str]) -> bool:
    """Whether a process that we may look at has one of these open for writing."""
    real = set(map(os.path.realpath, paths))
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with debuglog.suppress(OSError):
            if os.readlink(descriptor) in real and os.lstat(descriptor).st_mode & stat.S_IWUSR:
                return True
    return False
