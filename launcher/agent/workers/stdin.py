"""The agent's side of `--stdin`."""

from __future__ import annotations

import asyncio
import os

from launcher import protocol as p
from launcher.common import debuglog


class Stdin:
    """The pipe from which one worker reads."""

    def __init__(self) -> None:
        self._fd: int | None = None
        self._is_open = asyncio.Event()
        self._is_writable = asyncio.Event()

    def open(self) -> int:
        """Returns the worker's end."""
        self.close()
        theirs, self._fd = os.pipe()
        os.set_blocking(self._fd, False)
        self._is_open.set()
        return theirs

    def close(self) -> None:
        if self._fd is not None:
            asyncio.get_running_loop().remove_writer(self._fd)
            os.close(self._fd)
        self._fd = None
        self._is_writable.set()

    def end_attempt(self) -> None:
        """What comes from now on waits for the next attempt's worker."""
        self.close()
        self._is_open.clear()

    async def write(self, data: bytes) -> p.Done:
        """No bytes close the pipe. What the worker no longer takes is dropped."""
        await self._is_open.wait()
        loop = asyncio.get_running_loop()
        fd = self._fd
        if not data:
            self.close()
        with debuglog.suppress(BrokenPipeError):
            while data and fd is not None and fd == self._fd:
                try:
                    data = data[os.write(fd, data) :]
                except BlockingIOError:
                    self._is_writable.clear()
                    loop.add_writer(fd, self._is_writable.set)
                    await self._is_writable.wait()
                    if fd == self._fd:
                        loop.remove_writer(fd)
        return p.Done()
