"""One host's files, over a connection of their own."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator

from launcher import protocol as p
from launcher.common import debuglog
from launcher.common.waiting import within
from launcher.hosts import oneshot
from launcher.transfer.mover import Files
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError, Stream

_PING_INTERVAL = 60.0


@contextlib.asynccontextmanager
async def connect(dialer: Dialer, python: str | None = None) -> AsyncIterator[Files]:
    """Everything here raises HostError."""
    stream = await oneshot.dial(dialer, python)
    pings = asyncio.create_task(_keep_alive(stream))
    try:
        yield Files(_StreamConnection(stream))
    finally:
        pings.cancel()
        stream.pipe.write(p.encode(p.Exit()))  # it then removes what has arrived in part
        await stream.close(1)


@contextlib.asynccontextmanager
async def open_files(dialer: Dialer, folder: str, python: str | None = None) -> AsyncIterator[Files]:
    """Relative paths begin at `folder`."""
    async with connect(dialer, python) as files:
        await files.ask(p.OpenFiles(folder), p.Done)
        yield files


async def _keep_alive(stream: Stream) -> None:
    """The host's side leaves when it hears nothing, and we may be waiting long for another step to start."""
    while True:
        await asyncio.sleep(_PING_INTERVAL)
        stream.pipe.write(p.encode(p.Ping()))


class _StreamConnection:
    """Carries the mover's requests and answers over a stream to a host."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._decoder = p.Decoder()
        self._answers: deque[p.Frame] = deque()
        self._arrival = asyncio.Event()
        self._awaited = 0
        stream.listen(self._on_data)

    def send(self, request: p.Message, payload: bytes) -> None:
        self._awaited += 1
        self._stream.pipe.write(p.encode(request, payload))

    async def receive(self, patience: float) -> tuple[p.Message, bytes]:
        while not self._answers:
            if self._stream.pipe.closed:
                raise HostError("the connection closed during a copy", "Check the host and the network.")
            self._arrival.clear()
            try:
                await within(patience, self._arrival.wait())
            except asyncio.TimeoutError:
                raise HostError("a copy got stuck", "Check the host's disk and the network.") from None
        self._awaited -= 1
        frame = self._answers.popleft()
        return frame.message, frame.payload

    def _on_data(self, data: bytes) -> None:
        try:
            self._answers += self._decoder.feed(data)
        except p.ProtocolError:
            debuglog.passed_over()
            self._stream.abort()
        if len(self._answers) > self._awaited:
            self._answers.clear()
            self._stream.abort()
        self._arrival.set()
