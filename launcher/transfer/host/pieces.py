"""Reading and writing one file piece by piece, with its digest checked at both ends."""

from __future__ import annotations

import errno
import hashlib
import os
from typing import BinaryIO

from launcher import protocol as p
from launcher.common import runtime
from launcher.transfer.host.entries import stamp_of

_DIGEST_LENGTH = 32
_LARGEST_MARGIN = 256 << 20


class DamagedFile(OSError):
    """What has arrived is not what was sent."""


class Hash:
    """The digest of the bytes that have been added."""

    def __init__(self) -> None:
        self.size = 0
        self._hash = hashlib.sha256()

    def add(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)

    def add_from(self, file: BinaryIO, end: int) -> None:
        """Adds a file's bytes from the present size up to `end`."""
        while data := os.pread(file.fileno(), min(1 << 20, end - self.size), self.size):
            self.add(data)

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:_DIGEST_LENGTH]


def digest_of(path: str) -> str:
    total = Hash()
    with open(path, "rb") as file:
        total.add_from(file, os.fstat(file.fileno()).st_size)
    return total.digest


class Source:
    """A file that is being read. It stays open, so a job that renames another over it does not spoil the copy."""

    def __init__(self, path: str, entry: p.FileEntry) -> None:
        self.entry = entry
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - open until close()
        self._hash = Hash()
        self._opened = os.fstat(self._file.fileno())
        is_as_listed = entry["stamp"] in ("", stamp_of(path, self._opened))
        if not is_as_listed or self._opened.st_size != entry["size"]:
            self.close()
            raise OSError(errno.EBUSY, "it has changed since it was listed")

    def read(self, offset: int) -> tuple[bytes, str]:
        """One piece, and with the last one the whole file's digest."""
        if offset < self._hash.size:
            self._hash = Hash()
        self._hash.add_from(self._file, offset)
        data = os.pread(self._file.fileno(), p.FILE_PIECE_BYTES, offset)
        self._hash.add(data)
        status = os.fstat(self._file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise OSError(errno.EBUSY, "it changed while it was being read")
        if self._hash.size == self.entry["size"]:
            return data, self._hash.digest
        return data, ""

    def close(self) -> None:
        self._file.close()


class Part:
    """A file that is arriving under a temporary name. With `start`, it resumes an earlier try at that byte."""

    def __init__(self, path: str, entry: p.FileEntry, start: int = 0) -> None:
        self.path = path
        self.digest = ""
        """Set when the file is whole."""
        self._entry = entry
        self._hash = Hash()
        if not start:
            runtime.remove(path)  # a writer that still has the old one open cannot reach the new one
        flags = os.O_RDWR | os.O_NOFOLLOW
        if not start:
            flags |= os.O_CREAT | os.O_EXCL
        self._file = open(os.open(path, flags, entry["mode"] & 0o777 | 0o600), "r+b")  # noqa: SIM115
        self._hash.add_from(self._file, start)
        self._file.truncate(self._file.seek(self._hash.size))

    def write(self, offset: int, data: bytes, digest: str) -> None:
        """Takes the next piece. The last one comes with the sender's digest. A part that fails is removed."""
        try:
            if offset != self._hash.size or offset + len(data) > self._entry["size"]:
                raise DamagedFile(errno.EIO, "its pieces arrived out of order")
            self._file.write(data)
            self._hash.add(data)
            if self._hash.size == self._entry["size"]:
                self._finish(digest)
        except OSError:
            self.discard()
            raise

    def make_durable(self) -> None:
        if not self.digest:
            raise OSError(errno.EIO, f"{self._entry['path']} is incomplete")
        flush_to_disk(self.path)

    def close(self) -> None:
        self._file.close()

    def discard(self) -> None:
        runtime.remove(self.path)
        self._file.raw.close()  # what is still buffered may be what the disk has no room for

    def _finish(self, digest: str) -> None:
        self._file.close()
        if digest != self._hash.digest:
            raise DamagedFile(errno.EIO, "it was damaged in transfer: the checksums differ")
        if mtime := self._entry["mtime_ns"]:  # scripts often take the checkpoint with the latest time
            os.utime(self.path, ns=(mtime, mtime))
        self.digest = digest


def flush_to_disk(path: str) -> None:
    """Makes a file's content, or a folder's names, outlast a power cut."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot do that for a folder
            raise
    finally:
        os.close(fd)


def replace_durably(path: str, content: bytes) -> None:
    """Replaces a small file at one stroke."""
    new = os.path.join(os.path.dirname(path), p.PART_PREFIX + os.urandom(8).hex())
    try:
        with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(content)
        flush_to_disk(new)
        os.replace(new, path)
    finally:
        runtime.remove(new)
    flush_to_disk(os.path.dirname(path))


def require_room(folder: str, size: int) -> None:
    """Raises OSError unless the disk can take `size` bytes, and still has a margin for the jobs that use it."""
    disk = os.statvfs(folder)
    margin = min(disk.f_blocks * disk.f_frsize // 20, _LARGEST_MARGIN)
    if size and disk.f_blocks and disk.f_bavail * disk.f_frsize < size + margin:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), folder)
