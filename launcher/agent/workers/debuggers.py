"""Passes lines between the launcher and workers that stand in pdb."""

from __future__ import annotations

import functools
import itertools
import json
import socket
from collections.abc import Callable

from launcher.agent.workers.probes import listen_on
from launcher.common import debuglog
from launcher.common.pipe import Pipe
from launcher.protocol import DebuggerEvent, DebuggerInput

_LONGEST_MESSAGE = 16 << 20


class Debuggers:
    """The connections to the workers that have stopped in pdb."""

    def __init__(self, tell: Callable[[DebuggerEvent], None]) -> None:
        self._tell = tell
        self._numbers = itertools.count()
        self._pipes: dict[int, Pipe] = {}
        self._partial: dict[int, bytes] = {}
        self._latest: dict[int, DebuggerEvent] = {}

    def listen(self, path: str) -> None:
        listener: socket.socket = listen_on(path, lambda: self._accept(listener))

    def answer(self, typed: DebuggerInput) -> None:
        if pipe := self._pipes.get(typed.session):
            pipe.write(json.dumps(typed.line).encode() + b"\n")

    def dismiss(self) -> None:
        """A worker that handles SIGTERM must run on to act on it."""
        for session in list(self._pipes):
            self._close(session)

    def _accept(self, listener: socket.socket) -> None:
        with debuglog.suppress(OSError):
            fd = listener.accept()[0].detach()
            session = next(self._numbers)
            self._pipes[session] = Pipe(fd, fd, functools.partial(self._on_data, session))

    def _on_data(self, session: int, data: bytes) -> None:
        *lines, self._partial[session] = (self._partial.get(session, b"") + data).split(b"\n")
        for line in lines:
            self._latest[session] = DebuggerEvent(session, *json.loads(line))
            self._tell(self._latest[session])
        if not data or len(self._partial[session]) > _LONGEST_MESSAGE:
            self._close(session)

    def _close(self, session: int) -> None:
        self._pipes.pop(session).close()
        self._partial.pop(session, None)
        if (latest := self._latest.pop(session, None)) and latest.event != "running":
            self._tell(latest._replace(event="running", text=""))
