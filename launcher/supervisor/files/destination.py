"""The folder into which `launch fetch` writes. A host chooses the names, so none is trusted."""

import hashlib
import os

from launcher import protocol as p
from launcher.common import debuglog, runtime
from launcher.supervisor.files.remote import Piece


class Obstacle(Exception):
    """Why one file is not fetched."""


class InTheWay(Obstacle):
    pass


class Destination:
    def __init__(self, folder: str, overwrite: bool) -> None:
        self._folder = folder
        self._overwrite = overwrite

    def start_of(self, entry: p.FileEntry) -> int | None:
        """From where on the file is needed; None if it is here already. Raises Obstacle."""
        path = self._path_of(entry)
        if entry["link"] is not None and not _stays_below(entry["link"]):
            raise Obstacle(f"it is a link to {entry['link']}")
        if os.path.lexists(path):
            status = os.lstat(path)
            stamp = (os.readlink(path),) if os.path.islink(path) else (status.st_size, status.st_mtime_ns)
            if stamp == p.stamp_of(entry):
                return None
            if os.path.isdir(path) and not os.path.islink(path):
                raise Obstacle("a folder has its name here")
            if not self._overwrite:
                raise InTheWay("another file has its name here")
        with debuglog.suppress(OSError):
            return min(os.lstat(self._part_of(entry)).st_size, entry["size"])
        return 0

    def write(self, piece: Piece) -> None:
        """Raises Obstacle or OSError."""
        entry = piece.entry
        path, part = self._path_of(entry), self._part_of(entry)
        if not piece.offset:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            runtime.remove(part)
        if entry["link"] is not None:
            os.symlink(entry["link"], part)
        else:
            with open(
                os.open(part, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, entry["mode"] & 0o777 | 0o600), "wb"
            ) as file:
                file.seek(piece.offset)
                file.write(piece.data)
        if piece.is_last:
            if os.path.lexists(path) and not self._overwrite:
                raise InTheWay("another file has its name here")
            os.utime(part, ns=(entry["mtime_ns"], entry["mtime_ns"]), follow_symlinks=False)
            os.replace(part, path)

    def remove_old_parts(self, fetched: list[p.FileEntry]) -> None:
        """Those of earlier states of these files."""
        prefixes: dict[str, set[str]] = {}
        for entry in fetched:
            folder, name = os.path.split(self._part_of(entry))
            prefixes.setdefault(folder, set()).add(name.rpartition("-")[0])
        for folder, ours in prefixes.items():
            runtime.remove(
                *(f"{folder}/{name}" for name in os.listdir(folder) if name.rpartition("-")[0] in ours)
            )

    def _path_of(self, entry: p.FileEntry) -> str:
        if not _stays_below(entry["name"]) or "." in entry["name"].split("/"):
            raise Obstacle("its name leads out of the folder")
        *parents, last = entry["name"].split("/")
        path = self._folder
        for parent in parents:
            if os.path.islink(path := os.path.join(path, parent)):
                raise Obstacle(f"{path} is a link here, and is not followed")
        return os.path.join(path, last)

    def _part_of(self, entry: p.FileEntry) -> str:
        """Named after the file's state too, so that only the very same file is resumed."""
        folder, name = os.path.split(self._path_of(entry))
        digests = (hashlib.sha256(repr(each).encode()).hexdigest()[:16] for each in (name, p.stamp_of(entry)))
        return os.path.join(folder, p.PART_PREFIX + "-".join(digests))


def _stays_below(path: str) -> bool:
    return "\0" not in path and not {"", ".."} & set(path.rstrip("/").split("/"))
