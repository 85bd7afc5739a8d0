"""When a log's lines were written: a file beside the logs has an offset and a Unix time for each second."""

import os
import time
from collections.abc import Callable
from typing import BinaryIO

from launcher.common import debuglog
from launcher.record.folder import private

_FOLDER = "launch-times"


def _path_for(log: str) -> str:
    logs, name = os.path.split(log)
    return os.path.join(os.path.dirname(logs), _FOLDER, name)


def note(log: str, offset: int, second: int) -> None:
    os.makedirs(os.path.dirname(path := _path_for(log)), 0o700, exist_ok=True)
    with open(path, "ab", opener=private) as file:
        file.write(b"%d %d\n" % (offset, second))


def cut_out(log: str, first: int, last: int, put_in: int) -> None:
    """Follows a log in which the bytes from `first` to `last` were replaced by so many."""
    path = _path_for(log)
    with debuglog.suppress(OSError), open(path, "rb") as old:
        with open(path + ".new", "wb", opener=private) as new:
            skipped = b""
            while entry := _read_entry(old):
                offset, second = entry
                moved = offset
                if offset >= first:
                    moved = max(offset, last) - last + first + put_in
                line = b"%d %d\n" % (moved, second)
                if first <= offset <= last:
                    skipped = line
                else:
                    new.write(skipped + line)
                    skipped = b""
            new.write(skipped)
        os.replace(path + ".new", path)


def remove(log: str) -> None:
    with debuglog.suppress(OSError):
        os.unlink(path := _path_for(log))
        os.rmdir(os.path.dirname(path))


def has_times(log: str) -> bool:
    return os.path.isfile(_path_for(log))


def stamper(log: str) -> Callable[[int, bytes], bytes]:
    """Returns a function that puts the local time before each of the lines which begin at an offset."""
    position = 0
    second = 0
    latest = 0

    def stamp(offset: int, lines: bytes) -> bytes:
        nonlocal position, second, latest
        if offset < latest:  # the log has been shortened
            position = 0
        stamped = []
        with open(_path_for(log), "rb") as times:
            times.seek(position)
            entry = _read_entry(times)
            for line in filter(None, lines.splitlines(keepends=True)):
                while entry and entry[0] <= offset:
                    position, second, entry = times.tell(), entry[1], _read_entry(times)
                stamped.append(time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(second)).encode() + line)
                latest = offset = offset + len(line)
        return b"".join(stamped)

    return stamp


def _read_entry(file: BinaryIO) -> tuple[int, int] | None:
    words = (line := file.readline(64)).split()
    is_whole = line.endswith(b"\n") and len(words) == 2 and all(map(bytes.isdigit, words))
    if is_whole:
        return int(words[0]), int(words[1])
    return None
