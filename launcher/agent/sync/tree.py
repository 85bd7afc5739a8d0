"""One copy of a synced folder, with a record of which entries the sync made.

Only an entry that is still as the sync left it is ever replaced or deleted. Whatever else stands in the way is moved
to an attic. No symbolic link is followed.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import Any

from launcher.common import debuglog, runtime
from launcher.protocol import SyncEntry

_FILES = ("file", "program")


class Tree:
    def __init__(self, home: str, number: int, record: dict[str, Any]) -> None:
        self.folder = os.path.join(home, str(number))
        self.lease = f"{self.folder}.lease"
        self.attic = ""
        self.displaced: list[str] = []
        self._made: dict[str, list[Any]] = record["made"]
        """Path to kind, content and stamp. No stamp means that a job wrote the very same."""
        self._passed_on: dict[str, list[int]] = record["passed_on"]

    @staticmethod
    def open(home: str, number: int) -> Tree | None:
        folder = os.path.join(home, str(number))
        with debuglog.suppress(OSError, ValueError, KeyError), open(f"{folder}.json") as file:
            return (
                None
                if os.path.islink(folder) or not os.path.isdir(folder)
                else Tree(home, number, json.load(file))
            )
        return None

    @staticmethod
    def create(home: str, number: int) -> Tree:
        """Other launches know of it only once it has been updated."""
        tree = Tree(home, number, {"made": {}, "passed_on": {}})
        runtime.remove(f"{tree.folder}.json")
        os.mkdir(tree.folder)
        return tree

    def retire(self) -> None:
        """Its files stay, but are not looked at again."""
        runtime.remove(f"{self.folder}.json", self.lease)

    def matches(self, entries: list[SyncEntry]) -> bool:
        return len(entries) == len(self._made) and all(map(self._is_current, entries))

    def lacking(self, entries: list[SyncEntry]) -> list[int]:
        return [
            n for n, entry in enumerate(entries) if entry["kind"] in _FILES and not self._is_current(entry)
        ]

    def update(self, entries: list[SyncEntry], staged: dict[str, str]) -> None:
        stale = [entry for entry in entries if not self._is_current(entry) or entry["path"] in staged]
        try:
            for path in sorted(self._made.keys() - {entry["path"] for entry in entries}, reverse=True):
                if self._is_untouched(path):
                    self._remove(path)
                del self._made[path]
            for entry in stale:
                self._place(entry, staged.get(entry["path"], ""))
        finally:
            self._save()

    @property
    def kept(self) -> list[str]:
        """The synced files that a job has rewritten."""
        return [path for path, made in self._made.items() if made[2] and not self._is_untouched(path)]

    def copy_code_of(self, other: Tree) -> None:
        """Real copies, so that nothing done to one can reach the other."""
        for path, (kind, content, _) in sorted(other._made.items()):
            if other._status(path) and self._make_parents(path):
                untouched = other._is_untouched(path)
                if kind == "folder" and untouched:
                    os.makedirs(self._at(path), exist_ok=True)
                elif not stat.S_ISDIR(os.lstat(other._at(path)).st_mode):
                    shutil.copy2(other._at(path), self._at(path), follow_symlinks=False)
                self._made[path] = [kind, content, self._stamp(path) if untouched else other._made[path][2]]

    def inherit_from(self, older: Tree) -> None:
        """Each state of a file is passed on once, so that an old checkpoint that a job deleted stays deleted."""
        try:
            for path, status in older._written_by_jobs(""):
                before = older._passed_on.get(path)
                with debuglog.suppress(FileNotFoundError):  # its job is still at work
                    if before == _state(status) or self._adopt(older, path, status, before):
                        older._passed_on[path] = _state(status)
        finally:
            older._save()

    def _adopt(self, older: Tree, path: str, theirs: os.stat_result, before: list[int] | None) -> bool:
        """Returns False if the file changed while it was being copied."""
        ours, is_as_synced = self._status(path), self._is_untouched(path)
        # A job's version of a synced file counts only until the file changes on the launcher's side.
        is_outdated = path in self._made and self._made[path][:2] != older._made.get(path, [])[:2]
        is_newer = ours and not is_as_synced and ours.st_mtime_ns >= theirs.st_mtime_ns
        if (ours and (is_outdated or is_newer or stat.S_ISDIR(ours.st_mode))) or not self._make_parents(path):
            return True
        copy = f"{self.folder}.copy"
        try:
            if not stat.S_ISDIR(theirs.st_mode):
                # With a hard link, a job that writes in place would overwrite the other job's result.
                shutil.copy2(older._at(path), copy, follow_symlinks=False)
                if _state(os.lstat(older._at(path))) != _state(theirs):
                    return False
            if ours and (is_as_synced or _state(ours) == before):  # it is no job's only copy
                os.unlink(self._at(path))
            elif ours:
                self._displace(path)
            os.mkdir(self._at(path)) if stat.S_ISDIR(theirs.st_mode) else os.rename(copy, self._at(path))
        finally:
            runtime.remove(copy)
        return True

    def _written_by_jobs(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        with debuglog.suppress(OSError):
            for name in sorted(set(os.listdir(self._at(folder))) - {"__pycache__"}):
                path = os.path.join(folder, name)
                status = self._status(path)
                if status and stat.S_IFMT(status.st_mode) in (stat.S_IFDIR, stat.S_IFREG, stat.S_IFLNK):
                    if not self._is_untouched(path):
                        yield path, status
                    if stat.S_ISDIR(status.st_mode):
                        yield from self._written_by_jobs(path)

    def _place(self, entry: SyncEntry, staged: str) -> None:
        path, kind, target = entry["path"], entry["kind"], self._at(entry["path"])
        if {"", ".", ".."} & set(path.split("/")) or not self._make_parents(path):
            raise OSError(f"{path} is not inside the folder")
        old = self._status(path)
        if old and not self._is_untouched(path) and _holds(target, old, entry):
            self._made[path] = [kind, entry["content"], self._stamp(path) if kind == "folder" else None]
            return
        if old and self._is_untouched(path):
            self._remove(path)
        if self._status(path):
            self._displace(path)
        if kind == "folder":
            os.mkdir(target)
        elif kind == "link":
            os.symlink(entry["content"], target)
        else:
            # Python takes its bytecode for current if the source has the same size and the same whole second.
            if old and int(old.st_mtime) >= int(os.stat(staged).st_mtime):
                os.utime(staged, (old.st_atime, int(old.st_mtime) + 1))
            os.rename(staged, target)
        self._made[path] = [kind, entry["content"], self._stamp(path)]

    def _remove(self, path: str) -> None:
        if self._made[path][0] != "folder":
            return os.unlink(self._at(path))
        with debuglog.suppress(OSError):  # it holds a job's files
            os.rmdir(self._at(path))

    def _displace(self, path: str) -> None:
        self.attic = self.attic or tempfile.mkdtemp(prefix="displaced-", dir=os.path.dirname(self.folder))
        target = os.path.join(self.attic, path)
        if os.path.lexists(target) or os.path.realpath(target) != os.path.join(
            os.path.realpath(self.attic), path
        ):
            target = os.path.join(tempfile.mkdtemp(dir=self.attic), path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.rename(self._at(path), target)
        self.displaced.append(path)

    def _is_current(self, entry: SyncEntry) -> bool:
        """A file that a job rewrote counts too, until it changes on the launcher's side."""
        made, status = self._made.get(entry["path"]), self._status(entry["path"])
        if not (made and status) or made[:2] != [entry["kind"], entry["content"]]:
            return False
        return entry["kind"] != "folder" or stat.S_ISDIR(status.st_mode)

    def _is_untouched(self, path: str) -> bool:
        stamp = self._stamp(path)
        return stamp is not None and path in self._made and self._made[path][2] == stamp

    def _stamp(self, path: str) -> list[int] | None:
        status = self._status(path)
        return status and [stat.S_IFMT(status.st_mode), *_state(status)]

    def _status(self, path: str) -> os.stat_result | None:
        """None also for what lies behind a link."""
        parent = os.path.dirname(path)
        if parent and self._stamp(parent) != [stat.S_IFDIR]:
            return None
        try:
            return os.lstat(self._at(path))
        except OSError:
            debuglog.passed_over()
            return None

    def _make_parents(self, path: str) -> bool:
        """False if a file or a link is in the way."""
        parent = os.path.dirname(path)
        if parent and not self._status(parent) and self._make_parents(parent):
            os.mkdir(self._at(parent))
        return not parent or self._stamp(parent) == [stat.S_IFDIR]

    def _at(self, path: str) -> str:
        return os.path.join(self.folder, path)

    def _save(self) -> None:
        with open(f"{self.folder}.new", "w") as file:
            json.dump({"format": 1, "made": self._made, "passed_on": self._passed_on}, file)
        os.replace(f"{self.folder}.new", f"{self.folder}.json")


def _state(status: os.stat_result) -> list[int]:
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns]


def _holds(path: str, status: os.stat_result, entry: SyncEntry) -> bool:
    if entry["kind"] == "folder":
        return stat.S_ISDIR(status.st_mode)
    if entry["kind"] == "link":
        return stat.S_ISLNK(status.st_mode) and os.readlink(path) == entry["content"]
    if not stat.S_ISREG(status.st_mode) or status.st_size != entry["size"]:
        return False
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest().startswith(entry["content"])
