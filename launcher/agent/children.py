"""Starting and reaping the agent's children, adopted orphans included."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections.abc import Callable

import psutil

from launcher.agent import processes, system
from launcher.common.pipe import Pipe

OnExit = Callable[[int, int], None]
"""Gets the exit code and the peak memory."""


class Children:
    def __init__(self) -> None:
        self._watched: dict[int, OnExit] = {}
        self._helpers: set[int] = set()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    def start(self, argv: list[str], env: dict[str, str], fds: tuple[int, int, int], on_exit: OnExit) -> int:
        stdin, stdout, stderr = fds
        child = subprocess.Popen(
            argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
        child.returncode = 0  # we reap it ourselves, and Popen must not try
        self.watch(child.pid, on_exit)
        return child.pid

    def watch(self, pid: int, on_exit: OnExit) -> None:
        self._watched[pid] = on_exit

    def start_helper(self, argv: list[str], env: dict[str, str]) -> Helper:
        """A process of the agent's own, which sweeps between attempts leave alone."""
        ours, theirs = socket.socketpair()
        with theirs:
            fds = theirs.fileno(), theirs.fileno(), subprocess.DEVNULL
            pid = self.start(argv, env, fds, lambda *_: self._helpers.discard(pid))
        self._helpers.add(pid)
        return Helper(psutil.Process(pid), ours)

    def reap(self) -> bool:
        """Returns whether any child remains."""
        dead, remaining = system.reap()
        for pid, code, peak_memory in dead:
            if on_exit := self._watched.pop(pid, None):
                on_exit(code, peak_memory)
        return remaining

    def of_the_job(self) -> list[psutil.Process]:
        return processes.descendants(spare=self._helpers) if self.reap() else []


class Helper:
    """Speaks lines on a socket that is its stdin and stdout."""

    def __init__(self, process: psutil.Process, channel: socket.socket) -> None:
        self._process = process
        self._channel = channel
        self._lines = asyncio.StreamReader(limit=8 << 20)
        fd = os.dup(channel.fileno())
        self._pipe = Pipe(
            fd, fd, lambda data: self._lines.feed_data(data) if data else self._lines.feed_eof()
        )

    def write(self, data: bytes) -> None:
        self._pipe.write(data)

    async def read_line(self) -> bytes:
        return await self._lines.readline()

    def end(self, signum: int) -> None:
        processes.send(self._process, signum)
        self._pipe.close()
        with contextlib.suppress(OSError):
            self._channel.close()
