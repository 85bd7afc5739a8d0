"""Reading and writing a host's files, for `--share` and `launch fetch`.

This has a connection of its own, so no heartbeat waits behind it. Requests are answered in order, each by the
message that it names or by `Failed`.
"""

from __future__ import annotations

from launcher.common.records import NamedTuple, TypedDict
from launcher.protocol.tags import tagged

FILE_PIECE_BYTES = 256 << 10
MOST_FILES = 50_000
PART_PREFIX = ".launch-part-"
"""Of a file that has not arrived whole."""


class FileEntry(TypedDict):
    path: str  # on the host, from the job's folder unless it is absolute
    name: str  # the same, but from the last part of what was asked for if that lies outside the folder
    size: int
    mtime_ns: int
    mode: int
    link: str | None  # where it leads, if it is a symbolic link


@tagged("open-files")
class OpenFiles(NamedTuple):
    """Begins such a connection. Answered by `Done`."""

    folder: str


@tagged("list-files")
class ListFiles(NamedTuple):
    """Answered by `FileList`."""

    paths: list[str]
    since: float | None = None  # only what was written after this Unix time


@tagged("file-list")
class FileList(NamedTuple):
    files: list[FileEntry]
    missing: list[str]  # of the paths
    age: float = 0.0  # of the newest file


@tagged("find-writers")
class FindWriters(NamedTuple):
    """Asks whether a process has any file of the latest list open for writing. Answered by `Matched`."""


@tagged("read-file")
class ReadFile(NamedTuple):
    """Answered by `Done` with a piece, as long as the file is as it was listed."""

    entry: FileEntry
    offset: int


@tagged("write-file")
class WriteFile(NamedTuple):
    """A piece follows. It is written beside the file. Answered by `Done`."""

    entry: FileEntry
    offset: int


@tagged("place-files")
class PlaceFiles(NamedTuple):
    """Gives all that was written its real names. Answered by `Done`."""


def stamp_of(entry: FileEntry) -> tuple[object, ...]:
    """Equal for two entries with the same content, as far as that can be told without reading them."""
    return (entry["link"],) if entry["link"] is not None else (entry["size"], entry["mtime_ns"])
