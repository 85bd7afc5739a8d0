"""Hearing from the kernel that files were closed or renamed, through inotify."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable

from launcher.common import debuglog
from launcher.transfer.host.entries import parents_of

_CLOSE_WRITE, _MOVED_TO, _CREATE, _DELETE, _OVERFLOW = 0x8, 0x80, 0x100, 0x200, 0x4000
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_MOST_FOLDERS = 256  # a user's watches are limited, and editors need theirs
_MOST_NAMES = 10_000


class Changes:
    """Watches the folders above some paths. Where the kernel refuses, `fd` is None and nothing is ever heard."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._libc = ctypes.CDLL(None)
        self._watched: dict[int, str] = {}
        self._renamed: set[str] = set()
        self.fd: int | None = None
        with debuglog.suppress(AttributeError):
            fd = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            self.fd = fd if fd >= 0 else None

    def watch_above(self, paths: Iterable[str]) -> None:
        folders = {"", *(parent for path in paths for parent in parents_of(path))}
        if self.fd is not None:
            for folder in sorted(folders, key=len)[:_MOST_FOLDERS]:
                path = os.fsencode(os.path.join(self._folder, folder))
                watch = self._libc.inotify_add_watch(
                    self.fd, path, _CLOSE_WRITE | _MOVED_TO | _CREATE | _DELETE
                )
                if watch >= 0:
                    self._watched[watch] = folder
        for watch in [watch for watch, folder in self._watched.items() if folder not in folders]:
            self._libc.inotify_rm_watch(self.fd, watch)
            del self._watched[watch]

    def renamed(self) -> set[str]:
        """The paths whose latest change was that a file was renamed to them."""
        data = b""
        with debuglog.suppress(BlockingIOError):
            data = os.read(self.fd, 8 << 20) if self.fd is not None else b""  # more than the kernel queues
        offset = 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            name = os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
            if mask & _OVERFLOW or len(self._renamed) > _MOST_NAMES:
                self._renamed.clear()
            elif watch in self._watched and mask & _MOVED_TO:
                self._renamed.add(os.path.join(self._watched[watch], name))
            elif watch in self._watched:
                self._renamed.discard(os.path.join(self._watched[watch], name))
        return self._renamed

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None
