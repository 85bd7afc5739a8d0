"""Taking new connections on an agent's sockets, and reading the request with which each begins."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable

from launcher import protocol as p
from launcher.agent.callers import sockets
from launcher.agent.workers.probes import listen_on
from launcher.common import debuglog
from launcher.common.pipe import Pipe

_CALLER_PATIENCE = 10.0

Welcome = Callable[[Pipe, p.Message, bool], None]
"""Gets the connection, its request, and whether it came through the private runtime folder."""


def take_callers(address: str, welcome: Welcome) -> None:
    """Listens at this address from now on. Raises OSError."""
    is_private = not sockets.is_abstract(address)

    def accept() -> None:
        with debuglog.suppress(OSError), listener.accept()[0] as connection:
            if is_private or sockets.is_own_user(connection):
                _Caller(connection.detach(), is_private, welcome)

    listener: socket.socket = listen_on(address, accept)


class _Caller:
    """A new connection. It is handed on when its request has arrived, and closed if that takes too long."""

    def __init__(self, fd: int, is_trusted: bool, welcome: Welcome) -> None:
        self._is_trusted = is_trusted
        self._welcome = welcome
        self._has_asked = False
        self._decoder = p.Decoder()
        self._pipe = Pipe(fd, fd, self._on_data)
        self._timer = asyncio.get_running_loop().call_later(_CALLER_PATIENCE, self._pipe.close)

    def _on_data(self, data: bytes) -> None:
        if self._has_asked:  # a caller says no more until it has an answer
            return
        with debuglog.suppress(p.ProtocolError):
            if frames := self._decoder.feed(data):
                self._has_asked = True
                self._timer.cancel()
                self._welcome(self._pipe, frames[0].message, self._is_trusted)
