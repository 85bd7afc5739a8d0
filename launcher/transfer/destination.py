"""The folder into which `launch fetch` writes. A host chooses the names, so none is trusted."""

import hashlib
import os

from launcher import protocol as p
from launcher.common import debuglog, runtime
from launcher.transfer.host.pieces import DamagedFile, Part, flush_to_disk
from launcher.transfer.mover import Piece


class Obstacle(Exception):
    """Why one file is not fetched."""


class InTheWay(Obstacle):
    """Something in the destination keeps a file from being written."""


class Destination:
    """Takes one file at a time, under the name that it is given. All of this blocks."""

    def __init__(self, folder: str, overwrite: bool) -> None:
        self._folder = folder
        self._overwrite = overwrite
        self._part: Part | None = None

    def start_of(self, name: str, entry: p.FileEntry) -> int | None:
        """From where on the file is needed; None if it is here already. Raises Obstacle."""
        path = self.path_of(name)
        if entry["link"] is not None and not _stays_below(entry["link"]):
            raise Obstacle(f"it is a link to {entry['link']}")
        if os.path.lexists(path):
            status = os.lstat(path)
            state: tuple[object, ...]
            if os.path.islink(path):
                state = (os.readlink(path),)
            else:
                state = (status.st_size, status.st_mtime_ns)
            if state == state_of(entry):
                return None
            if os.path.isdir(path) and not os.path.islink(path):
                raise Obstacle("a folder with that name exists here")
            if not self._overwrite:
                raise InTheWay("another file with that name exists here")
        with debuglog.suppress(OSError):
            return min(os.lstat(self._part_of(name, entry)).st_size, entry["size"])
        return 0

    def write(self, name: str, piece: Piece) -> bool:
        """Returns whether the file is whole now, and has its name. Raises Obstacle or OSError."""
        entry = piece.entry
        path = self.path_of(name)
        part = self._part_of(name, entry)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if entry["link"] is not None:
            runtime.remove(part)
            os.symlink(entry["link"], part)
        elif not self._write_part(part, piece):
            return False
        if os.path.lexists(path) and not self._overwrite:
            raise InTheWay("another file with that name exists here")
        os.replace(part, path)
        flush_to_disk(os.path.dirname(path))
        return True

    def pause(self) -> None:
        """Leaves a file that has arrived in part for a later try."""
        if self._part:
            self._part.close()
            self._part = None

    def remove_old_parts(self, names: list[str]) -> None:
        """Those of earlier states of these files."""
        prefixes: dict[str, set[str]] = {}
        for name in names:
            prefixes.setdefault(os.path.dirname(self.path_of(name)), set()).add(_part_prefix(name))
        for folder, ours in prefixes.items():
            runtime.remove(
                *(f"{folder}/{name}" for name in os.listdir(folder) if name.rpartition("-")[0] in ours)
            )

    def path_of(self, name: str) -> str:
        if not _stays_below(name) or "." in name.split("/"):
            raise Obstacle("its path points outside the folder")
        *parents, last = name.split("/")
        path = self._folder
        for parent in parents:
            if os.path.islink(path := os.path.join(path, parent)):
                raise Obstacle(f"{path} is a link here, and is not followed")
        return os.path.join(path, last)

    def _write_part(self, path: str, piece: Piece) -> bool:
        if self._part is None or self._part.path != path:
            self.pause()
            self._part = Part(path, piece.entry, start=piece.offset)
        part, self._part = self._part, None
        try:
            part.write(piece.offset, piece.data, piece.digest)
        except DamagedFile as error:
            raise Obstacle(error.strerror) from None
        if part.digest:
            part.make_durable()
        else:
            self._part = part
        return bool(part.digest)

    def _part_of(self, name: str, entry: p.FileEntry) -> str:
        """Named after the file's state too, so that only the very same file is resumed."""
        return os.path.join(
            os.path.dirname(self.path_of(name)), f"{_part_prefix(name)}-{_short(state_of(entry))}"
        )


def state_of(entry: p.FileEntry) -> tuple[object, ...]:
    """Equal for a file and its copies on other machines, which keep its size and time."""
    if entry["link"] is not None:
        return (entry["link"],)
    return entry["size"], entry["mtime_ns"]


def _part_prefix(name: str) -> str:
    return p.PART_PREFIX + _short(os.path.basename(name))


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _stays_below(path: str) -> bool:
    return "\0" not in path and not {"", ".."} & set(path.rstrip("/").split("/"))
