"""Answers the requests of `protocol/files.py`, one after another, with one piece in memory at a time."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Callable
from typing import BinaryIO

from launcher import protocol as p
from launcher.agent import system
from launcher.agent.files import listing
from launcher.common import runtime

_PATIENCE = 300


def serve(
    request: p.OpenFiles,
    read: Callable[[], tuple[p.Message, bytes]],
    answer: Callable[[p.Message, bytes], None],
) -> None:
    try:
        os.chdir(os.path.expanduser(request.folder))
    except OSError as error:
        return answer(p.Failed(f"{request.folder}: {error.strerror}"), b"")
    answer(p.Done(), b"")
    system.disregard(signal.SIGUSR1, signal.SIGUSR2)
    for signum in (signal.SIGALRM, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, lambda *_: sys.exit(1))
    files = _Files()
    try:
        while True:
            signal.alarm(_PATIENCE)
            message, payload = read()
            if isinstance(message, p.Exit):
                return
            try:
                reply = files.obey(message, payload)
            except OSError as error:
                reply = p.Failed(str(error)), b""
            answer(*reply)
    finally:
        runtime.remove(*files.parts.values())


class _Files:
    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        """For each path that is being written, the file beside it."""
        self._listed: list[str] = []
        self._reading: tuple[p.FileEntry, BinaryIO] | None = None

    def obey(self, message: p.Message, payload: bytes) -> tuple[p.Message, bytes]:
        if isinstance(message, p.ListFiles):
            self._stop_reading()
            found = listing.list_files(message)
            self._listed = [each["path"] for each in found.files if each["link"] is None]
            return found, b""
        if isinstance(message, p.FindWriters):
            return p.Matched(listing.has_writer(self._listed)), b""
        if isinstance(message, p.ReadFile):
            return p.Done(), self._read(*message)
        if isinstance(message, p.WriteFile):
            self._write(message.entry, message.offset, payload)
        elif isinstance(message, p.PlaceFiles):
            for path in list(self.parts):
                os.replace(self.parts[path], path)
                del self.parts[path]
        return p.Done(), b""

    def _read(self, entry: p.FileEntry, offset: int) -> bytes:
        """The file stays open, so a job that renames a new checkpoint over it does not spoil the copy."""
        if self._reading is None or self._reading[0] != entry:
            self._stop_reading()
            self._reading = entry, open(entry["path"], "rb", buffering=0)  # noqa: SIM115
        fd = self._reading[1].fileno()
        data, status = os.pread(fd, p.FILE_PIECE_BYTES, offset), os.fstat(fd)
        if (status.st_size, status.st_mtime_ns) != p.stamp_of(entry):
            raise OSError(errno.EBUSY, "it changed while it was being read")
        return data

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading[1].close()
            self._reading = None

    def _write(self, entry: p.FileEntry, offset: int, data: bytes) -> None:
        path = entry["path"]
        if path not in self.parts:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self.parts[path] = os.path.join(os.path.dirname(path), p.PART_PREFIX + os.urandom(8).hex())
        part = self.parts[path]
        if entry["link"] is not None:
            return os.symlink(entry["link"], part)
        with open(os.open(part, os.O_WRONLY | os.O_CREAT, entry["mode"] | 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)
        if offset + len(data) == entry["size"]:
            os.utime(part, ns=(entry["mtime_ns"], entry["mtime_ns"]))
