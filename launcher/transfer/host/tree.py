"""One copy of a synced folder, with a record of which entries the sync made, and which run wrote each of the others.

Only an entry that is still as the sync left it is ever replaced or deleted. Whatever else stands in the way is moved
to an attic. No symbolic link is followed.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from launcher import protocol as p
from launcher.common import debuglog
from launcher.transfer.host import entries
from launcher.transfer.host.aside import Attic
from launcher.transfer.host.pieces import digest_of, replace_durably

FORMAT = 2
_FILES = ("file", "program")

State = list[int]
"""A file's size and time of change. A folder's is empty."""


class Tenant(TypedDict):
    """A run that has had the copy."""

    run_id: str
    started: float  # on the launcher's clock
    snapshot: str
    shared: list[str]


class Author(TypedDict):
    """Who wrote one state of one file."""

    state: State
    run: Tenant | None  # None if an earlier release ran the job
    arrived: int  # the number of the run, from 1, during or for which it came into this copy


class Tree:
    """One copy of a synced folder on a host, and the record that is kept beside it."""

    def __init__(self, folder: str, record: dict[str, Any]) -> None:
        self.folder = folder
        self.lease = f"{folder}.lease"
        self.attic = Attic(os.path.dirname(folder))
        self.outdated: list[str] = []
        """The fetched files that the last update did not use."""
        self.made: dict[str, list[Any]] = record["made"]
        """Path to kind, content and stamp. No stamp means that a job's file stands there."""
        self.passed_on: dict[str, State] = record["passed_on"]
        """What a later copy has been offered of the jobs' files."""
        self.tenants: list[Tenant] = record.get("tenants", [])
        self.authors: dict[str, Author] = record.get("authors", {})
        self.is_retired: bool = record.get("is_retired", False)
        """If so, no job will run here again, and a later copy has been offered all of its files."""
        self._set_aside: list[list[str]] = record.get("set_aside", [])
        """A run's id, the path that it wrote, and where that file is now."""

    @staticmethod
    def at(folder: str) -> Tree | None:
        """The copy in this folder, if it is one and has a record."""
        folder = folder.rstrip("/")
        if not os.path.basename(folder).isdecimal() or os.path.islink(folder) or not os.path.isdir(folder):
            return None
        with debuglog.suppress(OSError, ValueError, KeyError, TypeError), open(f"{folder}.json") as file:
            record = json.load(file)
            if record["format"] <= FORMAT:
                return Tree(os.path.realpath(folder), record)
            return None
        return None

    @staticmethod
    def create(folder: str) -> Tree:
        os.mkdir(folder)
        return Tree(os.path.realpath(folder), {"made": {}, "passed_on": {}})

    def save(self) -> None:
        record = {
            "format": FORMAT,
            "made": self.made,
            "passed_on": self.passed_on,
            "tenants": self.tenants,
            "authors": self.authors,
            "is_retired": self.is_retired,
            "set_aside": self._set_aside,
        }
        replace_durably(f"{self.folder}.json", json.dumps(record).encode())

    # Who wrote what.

    @property
    def tenant(self) -> Tenant | None:
        """The run that has the copy, or had it last."""
        if self.tenants:
            return self.tenants[-1]
        return None

    def author_of(self, path: str, status: os.stat_result) -> Author:
        """Only one run at a time has the copy, so whatever differs from the record is that run's."""
        known = self.authors.get(path)
        if known and known["state"] == state_of(status):
            return known
        return Author(state=state_of(status), run=self.tenant, arrived=len(self.tenants))

    def note_authors(self) -> None:
        """To be called before another run gets the copy."""
        files = [
            (path, status) for path, status in self.written_by_jobs() if not stat.S_ISDIR(status.st_mode)
        ]
        self.authors = {path: self.author_of(path, status) for path, status in files}

    def writer_as_seen_by(self, run_id: str, path: str) -> str:
        """As in `ResultFile`; empty where the record cannot tell."""
        status = self.status(path)
        if status is None or self.is_untouched(path):
            if status:
                return "sync"
            return ""
        author = self.author_of(path, status)
        turns = [number for number, each in enumerate(self.tenants, 1) if each["run_id"] == run_id]
        if author["run"] and author["run"]["run_id"] == run_id:
            return "this"
        if turns:
            if author["arrived"] > turns[0]:
                return "later"
            return "earlier"
        if author["run"]:
            return "later"
        return ""

    def set_aside_from(self, run_id: str) -> list[tuple[str, str]]:
        """The paths of that run's files which have been moved to an attic, and where they are."""
        return [(path, aside) for author, path, aside in self._set_aside if author == run_id]

    def written_by_jobs(self, folder: str = "") -> Iterator[tuple[str, os.stat_result]]:
        """Each folder comes before its content. Python environments are left out."""
        names: list[str] = []
        with debuglog.suppress(FileNotFoundError, PermissionError):
            names = sorted(os.listdir(self.path_of(folder)))
        for name in names:
            path = os.path.join(folder, name)
            status = self.status(path)
            if not status or name == "__pycache__" or name.startswith(p.PART_PREFIX):
                continue
            if stat.S_ISDIR(status.st_mode) and entries.is_environment(self.path_of(path)):
                continue
            if stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                if not self.is_untouched(path):
                    yield path, status
                if stat.S_ISDIR(status.st_mode):
                    yield from self.written_by_jobs(path)

    # Bringing it up to date.

    def lacking(self, synced: list[p.SyncEntry]) -> list[int]:
        """The numbers of the entries whose content must be sent."""
        return [
            number
            for number, entry in enumerate(synced)
            if entry["kind"] in _FILES and not (self._is_current(entry) or self._is_outdated(entry))
        ]

    def update(self, synced: list[p.SyncEntry], staged: Mapping[str, str]) -> None:
        self.outdated = [entry["path"] for entry in synced if self._is_outdated(entry)]
        stale = [
            entry
            for entry in synced
            if entry["path"] in staged or not (entry["kind"] in _FILES or self._is_current(entry))
        ]
        for path in sorted(self.made.keys() - {entry["path"] for entry in synced}, reverse=True):
            if self.is_untouched(path):
                self._remove(path)
            del self.made[path]
        for entry in stale:
            self._place(entry, staged.get(entry["path"], ""))

    @property
    def kept(self) -> list[str]:
        """The synced files that a job has rewritten."""
        return [path for path, made in self.made.items() if made[2] and not self.is_untouched(path)]

    def displace(self, path: str) -> None:
        run = self.author_of(path, os.lstat(self.path_of(path)))["run"]
        aside = self.attic.take(self.path_of(path), path)
        if run:
            self._set_aside.append([run["run_id"], path, aside])

    def _place(self, entry: p.SyncEntry, staged: str) -> None:
        path = entry["path"]
        kind = entry["kind"]
        target = self.path_of(path)
        if {"", ".", ".."} & set(path.split("/")) or not self.make_parents(path):
            raise OSError(f"{path} is not inside the folder")
        old = self.status(path)
        if old and not self.is_untouched(path) and _holds(target, old, entry):
            self.made[path] = [*_identity(entry), self.stamp(path) if kind == "folder" else None]
            return
        if old and self.is_untouched(path):
            self._remove(path)
        if self.status(path):
            self.displace(path)
        if kind == "folder":
            os.mkdir(target)
        elif kind == "link":
            os.symlink(entry["content"], target)
        else:
            # Python takes its bytecode for current if the source has the same size and the same whole second.
            if old and int(old.st_mtime) >= int(os.stat(staged).st_mtime):
                os.utime(staged, (old.st_atime, int(old.st_mtime) + 1))
            os.rename(staged, target)
        self.made[path] = [*_identity(entry), self.stamp(path)]

    def _remove(self, path: str) -> None:
        if self.made[path][0] != "folder":
            return os.unlink(self.path_of(path))
        with debuglog.suppress(OSError):  # it holds a job's files
            os.rmdir(self.path_of(path))

    def _is_current(self, entry: p.SyncEntry) -> bool:
        """A file that a job rewrote counts too, until it changes on the launcher's side."""
        made = self.made.get(entry["path"])
        status = self.status(entry["path"])
        if not (made and status) or made[:2] != _identity(entry):
            return False
        return entry["kind"] != "folder" or stat.S_ISDIR(status.st_mode)

    def _is_outdated(self, entry: p.SyncEntry) -> bool:
        """Whether `launch fetch` brought this file, and a job here has gone on since."""
        path = entry["path"]
        since = entry["yields_to"]
        status = self.status(path)
        if since is None or self.is_untouched(path):
            return False
        if status is None:
            return any(each["started"] >= since for each in self.tenants)
        run = self.author_of(path, status)["run"]
        is_newer = run is None or run["started"] >= since
        return is_newer and not self._is_current(entry) and not _holds(self.path_of(path), status, entry)

    # Looking at the disk.

    def is_untouched(self, path: str) -> bool:
        """Whether the entry is as the sync left it."""
        return path in self.made and self.made[path][2] is not None and self.made[path][2] == self.stamp(path)

    def stamp(self, path: str) -> list[int] | None:
        status = self.status(path)
        return status and [stat.S_IFMT(status.st_mode), *state_of(status)]

    def status(self, path: str) -> os.stat_result | None:
        """None also for what lies behind a link."""
        parent = os.path.dirname(path)
        if parent and self.stamp(parent) != [stat.S_IFDIR]:
            return None
        with debuglog.suppress(OSError):
            return os.lstat(self.path_of(path))
        return None

    def make_parents(self, path: str) -> bool:
        """False if a file or a link is in the way."""
        parent = os.path.dirname(path)
        if parent and not self.status(parent) and self.make_parents(parent):
            os.mkdir(self.path_of(parent))
        return not parent or self.stamp(parent) == [stat.S_IFDIR]

    def path_of(self, path: str) -> str:
        return os.path.join(self.folder, path)


def state_of(status: os.stat_result) -> State:
    if stat.S_ISDIR(status.st_mode):
        return []
    return [status.st_size, status.st_mtime_ns]


def _identity(entry: p.SyncEntry) -> list[str]:
    """Kind and content. A fetched file that the user then touches counts as changed, and so is sent."""
    if entry["yields_to"] is None:
        return [entry["kind"], entry["content"]]
    return [entry["kind"], f"fetched {entry['content']}"]


def _holds(path: str, status: os.stat_result, entry: p.SyncEntry) -> bool:
    if entry["kind"] == "folder":
        return stat.S_ISDIR(status.st_mode)
    if entry["kind"] == "link":
        return stat.S_ISLNK(status.st_mode) and os.readlink(path) == entry["content"]
    is_alike = stat.S_ISREG(status.st_mode) and status.st_size == entry["size"]
    return is_alike and digest_of(path) == entry["content"]
