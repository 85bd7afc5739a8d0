"""The pipes and terminals to which workers write, and passing on what arrives there."""

from __future__ import annotations

import asyncio
import errno
import fcntl
import os
import struct
import termios
from typing import NamedTuple

from launcher.agent.uplink import Uplink
from launcher.protocol import Output, Terminal
from launcher.protocol.channel import Lane

_STDERR_KEPT = 64 << 10  # NCCL's reason for an abort stands above pages of C++ frames
_READ_BYTES = 1 << 16
_MOST_DRAINED = 1 << 20  # what the largest pipe holds


class _Source(NamedTuple):
    """Whose output comes through one descriptor."""

    worker: int
    stream: int
    task: int | None


class Outputs:
    """Reads the workers' stdout and stderr, and keeps the end of each stderr."""

    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._sources: dict[int, _Source] = {}
        self._stderr: dict[int, bytes] = {}
        self._is_paused = False
        self._loop = asyncio.get_running_loop()

    def open(self, worker: int, stream: int, task: int | None, terminal: Terminal | None) -> int:
        """Returns the worker's end, which the caller must close."""
        if terminal and stream in terminal["streams"]:
            ours, theirs = _open_terminal(terminal)
        else:
            ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._sources[ours] = _Source(worker, stream, task)
        self._stderr[worker] = b""
        if not self._is_paused:
            self._loop.add_reader(ours, self._read, ours)
        return theirs

    def stderr_of(self, worker: int) -> bytes:
        """The last of it, with all that has been written so far."""
        self.drain(worker)
        return self._stderr.get(worker, b"")

    def pace(self) -> None:
        """Lets a flood of output wait in the pipes while the launcher is catching up."""
        if self._is_paused == self._uplink.congested:
            return
        self._is_paused = not self._is_paused
        for fd in self._sources:
            if self._is_paused:
                self._loop.remove_reader(fd)
            else:
                self._loop.add_reader(fd, self._read, fd)

    def drain(self, worker: int | None) -> None:
        """Passes on what one worker has written so far, or all."""
        for fd in self._descriptors_of(worker):
            read = 0
            while read <= _MOST_DRAINED and (size := self._read(fd)):
                read += size

    def close(self, worker: int | None = None) -> None:
        """One worker's, or all. Does not wait for the pipes' ends: a process that survived teardown may hold them."""
        self.drain(worker)
        for fd in self._descriptors_of(worker):
            self._close(fd)

    def _descriptors_of(self, worker: int | None) -> list[int]:
        return [fd for fd, source in self._sources.items() if worker in (None, source.worker)]

    def _read(self, fd: int) -> int:
        worker, stream, task = self._sources[fd]
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError as error:
            if error.errno != errno.EIO:  # that is how a terminal ends
                raise
            data = b""
        if not data:
            self._close(fd)
            return 0
        if stream == 2:
            self._stderr[worker] = (self._stderr[worker] + data)[-_STDERR_KEPT:]
        self._uplink.send(Output(worker, stream, task), data, Lane.OUTPUT)
        self.pace()
        return len(data)

    def _close(self, fd: int) -> None:
        source = self._sources.pop(fd)
        self._loop.remove_reader(fd)
        os.close(fd)
        self._uplink.send(Output(*source), lane=Lane.OUTPUT)


def _open_terminal(terminal: Terminal) -> tuple[int, int]:
    """A pseudo-terminal that changes no byte. On a host that has none to give, a pipe."""
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.OPOST
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", terminal["lines"], terminal["columns"], 0, 0))
    return ours, theirs
