"""One host's files, over a connection of their own, with a few MiB under way at most."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from launcher import protocol as p
from launcher.common import debuglog
from launcher.supervisor import oneshot
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError, Stream

Reply = TypeVar("Reply", bound=p.Message)

_PIECES_UNDER_WAY = 16
_STUCK_AFTER = 30.0
_SLOW_REQUEST = 240.0  # listing or renaming many files on a file server


class Piece(NamedTuple):
    entry: p.FileEntry
    offset: int
    data: bytes
    error: str = ""
    """Why the file cannot be read on."""

    @property
    def is_last(self) -> bool:
        return not self.error and self.offset + len(self.data) == self.entry["size"]


Reader = Callable[[Sequence[tuple[p.FileEntry, int]]], AsyncIterator[Piece]]
"""Gives the pieces of files, each from an offset on."""


def places(files: Iterable[tuple[p.FileEntry, int]]) -> Iterator[tuple[p.FileEntry, int]]:
    """Where each piece begins, for files that are wanted from some offset on. An empty one has one piece."""
    for entry, start in files:
        for offset in range(start, max(entry["size"], start + 1), p.FILE_PIECE_BYTES):
            yield entry, offset


@contextlib.asynccontextmanager
async def open_files(dialer: Dialer, folder: str, python: str | None = None) -> AsyncIterator["RemoteFiles"]:
    """Relative paths begin at `folder`. Everything here raises HostError."""
    stream = await oneshot.dial(dialer, python)
    try:
        files = RemoteFiles(stream)
        await files.ask(p.OpenFiles(folder), p.Done)
        yield files
        stream.pipe.write(p.encode(p.Exit()))
        await stream.close(1)
    finally:
        stream.abort()


class RemoteFiles:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._decoder = p.Decoder()
        self._answers: deque[p.Frame] = deque()
        self._arrival = asyncio.Event()
        self._awaited = 0
        stream.listen(self._on_data)

    async def ask(self, request: p.Message, kind: type[Reply]) -> Reply:
        self._send(request)
        return _as(kind, (await self._next_answer(_SLOW_REQUEST)).message)

    async def read(self, files: Sequence[tuple[p.FileEntry, int]]) -> AsyncIterator[Piece]:
        """The pieces of these files, each from its offset on. A file's error is its last piece."""
        failed: set[str] = set()
        wanted = (each for each in places(files) if each[0]["path"] not in failed)
        asked: deque[tuple[p.FileEntry, int]] = deque()
        while True:
            for place in itertools.islice(wanted, _PIECES_UNDER_WAY - len(asked)):
                asked.append(place)
                self._send(p.ReadFile(*place))
            if not asked:
                return
            (entry, offset), frame = asked.popleft(), await self._next_answer(_STUCK_AFTER)
            is_whole = len(frame.payload) == min(p.FILE_PIECE_BYTES, entry["size"] - offset)
            error = (
                frame.message.error
                if isinstance(frame.message, p.Failed)
                else ""
                if is_whole
                else "a short read"
            )
            if entry["path"] not in failed:
                failed.update([entry["path"]] if error else [])
                yield Piece(entry, offset, frame.payload, error)

    async def write(self, pieces: AsyncIterator[Piece]) -> None:
        """The files get their names only when all of them have arrived."""
        async for piece in pieces:
            if self._awaited >= _PIECES_UNDER_WAY:
                _as(p.Done, (await self._next_answer(_SLOW_REQUEST)).message)
            self._send(p.WriteFile(piece.entry, piece.offset), piece.data)
        while self._awaited:
            _as(p.Done, (await self._next_answer(_SLOW_REQUEST)).message)
        await self.ask(p.PlaceFiles(), p.Done)

    def _send(self, request: p.Message, payload: bytes = b"") -> None:
        self._awaited += 1
        self._stream.pipe.write(p.encode(request, payload))

    async def _next_answer(self, patience: float) -> p.Frame:
        """`patience` is for a silence, and not for the whole answer."""
        while not self._answers:
            if self._stream.pipe.closed:
                raise HostError("the connection closed during a copy", "Check the host and the network.")
            self._arrival.clear()
            try:
                await asyncio.wait_for(self._arrival.wait(), patience)
            except asyncio.TimeoutError:
                raise HostError("a copy got stuck", "Check the host's disk and the network.") from None
        self._awaited -= 1
        return self._answers.popleft()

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


def _as(kind: type[Reply], answer: p.Message) -> Reply:
    if isinstance(answer, kind):
        return answer
    problem = answer.error if isinstance(answer, p.Failed) else "it gave a wrong answer"
    raise HostError(problem, "Check the path, its permissions and the room on that disk.", reached=True)
