"""Starting and reaping the agent's children, adopted orphans included."""

from __future__ import annotations

import asyncio
import signal
import socket
import subprocess
from collections.abc import Callable
from typing import NoReturn

import psutil

from launcher.agent import system
from launcher.agent.processes import procs
from launcher.agent.processes.spawning import spawn
from launcher.common import debuglog

COULD_NOT_START = 127
HANDOVER_WAIT = 10.0
"""For a helper that is to become a worker, or to fork one."""
_LONGEST_ANSWER = 8 << 20

OnExit = Callable[[int, int], None]
"""Gets the exit code and the peak memory."""


class Children:
    """Starts and reaps the agent's child processes, and tells the job's from the agent's own helpers."""

    def __init__(self) -> None:
        self._watched: dict[int, OnExit] = {}
        self._helpers: set[int] = set()
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self.reap)

    def start(self, argv: list[str], env: dict[str, str], fds: tuple[int, int, int], on_exit: OnExit) -> int:
        loop = asyncio.get_running_loop()

        def report_failure(pid: int, error: Exception) -> None:
            debuglog.debug(f"cannot start {argv[0]}: {error}")
            if self._watched.pop(pid, None):  # unless we were the ones to reap it
                on_exit(COULD_NOT_START, 0)

        def on_late_failure(pid: int, error: Exception) -> None:
            loop.call_soon_threadsafe(report_failure, pid, error)

        self.watch(pid := spawn(argv, env, fds, on_late_failure), on_exit)
        return pid

    def watch(self, pid: int, on_exit: OnExit) -> None:
        self._watched[pid] = on_exit

    def start_helper(self, argv: list[str], env: dict[str, str], with_stdout: bool = False) -> Helper:
        """A process of the agent's own, which teardowns between attempts leave alone.

        Its stdout is dropped unless asked for, since a `sitecustomize` or a library may print there.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            stdout = theirs.fileno() if with_stdout else subprocess.DEVNULL
            fds = theirs.fileno(), stdout, subprocess.DEVNULL
            pid = self.start(argv, env, fds, lambda *_: self._helpers.discard(pid))
        self._helpers.add(pid)
        return Helper(psutil.Process(pid), ours)

    def is_helper(self, pid: int) -> bool:
        return pid in self._helpers

    def release(self, helper: Helper) -> int:
        """Makes a helper part of the job. Returns its pid."""
        self._helpers.discard(helper.pid)
        helper.hang_up()
        return helper.pid

    def run_helper(self, argv: list[str], timeout: float) -> tuple[bytes, bytes]:
        """Blocks, and returns the stdout and stderr of a program of the agent's own. Raises TimeoutExpired."""
        pipe = subprocess.PIPE
        child = subprocess.Popen(argv, env={}, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)
        self._helpers.add(child.pid)
        try:
            return child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            with debuglog.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=1)
            raise
        finally:
            self._helpers.discard(child.pid)

    def reap(self) -> bool:
        """Returns whether any child remains."""
        dead, remaining = system.reap()
        for pid, code, peak_memory in dead:
            if on_exit := self._watched.pop(pid, None):
                on_exit(code, peak_memory)
        return remaining

    def of_the_job(self) -> list[psutil.Process]:
        if not self.reap():
            return []
        return procs.descendants(spare=self._helpers)


class Helper:
    """Answers in lines, on a socket that is its stdin."""

    def __init__(self, process: psutil.Process, channel: socket.socket) -> None:
        self.pid = process.pid
        self._process = process
        self._channel = channel
        channel.setblocking(False)

    async def read_line(self, after: bytes = b"") -> bytes:
        """Empty if it has died."""
        loop = asyncio.get_running_loop()
        line = b""
        with debuglog.suppress(OSError):
            await self.write(after)
            while not line.endswith(b"\n") and len(line) < _LONGEST_ANSWER:
                line += await loop.sock_recv(self._channel, 1 << 16) or _died()
            return line
        return b""

    def pass_descriptors(self, fds: list[int]) -> None:
        """They travel with a space, which begins the next line. Raises OSError, also if that would have to wait."""
        socket.send_fds(self._channel, [b" "], fds)

    def open_conversation(self) -> Helper:
        """The same process on a new socket. Raises what `pass_descriptors` does."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.pass_descriptors([theirs.fileno()])
            return Helper(self._process, ours.dup())

    async def write(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self._channel, data)

    def end_line(self) -> None:
        """Raises OSError, also if that would have to wait."""
        self._channel.send(b"\n")

    def hang_up(self) -> None:
        # A read that was cancelled a moment ago is still registered, and the number is about to be free.
        asyncio.get_running_loop().call_soon(self._channel.close)

    def end(self, signum: int) -> None:
        procs.send(self._process, signum)
        self.hang_up()


def _died() -> NoReturn:
    raise ConnectionResetError
