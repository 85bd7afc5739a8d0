"""`launch fetch`: bringing files home from one source after another."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from launcher import protocol as p
from launcher.common.threads import in_thread
from launcher.supervisor.files.destination import Destination, InTheWay, Obstacle
from launcher.supervisor.files.remote import Piece, Reader, open_files
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError

_TRIES = 4


@dataclass
class Tally:
    fetched: list[p.FileEntry] = field(default_factory=list)
    present: set[str] = field(default_factory=set)
    in_the_way: set[str] = field(default_factory=set)
    problems: dict[str, str] = field(default_factory=dict)
    other_versions: dict[str, list[str]] = field(default_factory=dict)
    """For each host, the files that it has in another state than an earlier host."""
    found: set[str] = field(default_factory=set)
    """Of the paths that were asked for."""
    received: int = 0
    """Bytes, without those that an earlier try had brought."""


class Fetch:
    def __init__(self, destination: Destination, show: Callable[[str, int, int], None]) -> None:
        """`show` gets a source's name, and how many of its bytes are here out of how many."""
        self.tally = Tally()
        self._destination = destination
        self._show = show
        self._owners: dict[str, tuple[str, tuple[object, ...]]] = {}

    async def from_host(self, dialer: Dialer, folder: str, request: p.ListFiles) -> None:
        """Dials again after a broken connection, for as long as that brings anything. Raises HostError or OSError."""
        tries_left = _TRIES
        while tries_left:
            received, is_connected = self.tally.received, False
            try:
                async with open_files(dialer, folder) as remote:
                    listed, is_connected = await remote.ask(request, p.FileList), True
                    self.tally.found |= set(request.paths) - set(listed.missing)
                    if await self.take(dialer.host.label, listed.files, remote.read):
                        return
                tries_left -= 1
            except HostError as error:
                is_first_call = tries_left == _TRIES and not is_connected
                tries_left = _TRIES - 1 if self.tally.received > received else tries_left - 1
                if error.reached or is_first_call or not tries_left:
                    raise
                await asyncio.sleep(1)

    async def take(self, source: str, files: Sequence[p.FileEntry], read: Reader) -> bool:
        """Returns whether every file could be read."""
        tally, wanted = self.tally, await in_thread(lambda: self._wanted(source, files))
        done, total = sum(start for _, start in wanted), sum(entry["size"] for entry, _ in wanted)
        is_whole = True
        async for piece in read([each for each in wanted if each[0]["link"] is None]):
            is_whole &= not piece.error
            await in_thread(functools.partial(self._keep, piece))
            done, tally.received = done + len(piece.data), tally.received + len(piece.data)
            self._show(source, done, total)
        for link in [entry for entry, _ in wanted if entry["link"] is not None]:
            self._keep(Piece(link, 0, b""))
        return is_whole

    def _wanted(self, source: str, files: Sequence[p.FileEntry]) -> list[tuple[p.FileEntry, int]]:
        tally, wanted = self.tally, []
        fetched = {each["name"] for each in tally.fetched}
        tally.other_versions[source] = []
        for entry in files:
            name = entry["name"]
            owner, stamp = self._owners.setdefault(name, (source, p.stamp_of(entry)))
            if owner != source and stamp != p.stamp_of(entry):
                tally.other_versions[source].append(name)
            elif name not in fetched:
                try:
                    start = self._destination.start_of(entry)
                    tally.present.add(name) if start is None else wanted.append((entry, start))
                except Obstacle as obstacle:
                    self._note(name, obstacle)
        return wanted

    def _keep(self, piece: Piece) -> None:
        name = piece.entry["name"]
        try:
            if piece.error:
                raise Obstacle(piece.error)
            self._destination.write(piece)
        except Obstacle as obstacle:
            return self._note(name, obstacle)
        if piece.is_last:
            self.tally.fetched.append(piece.entry)
            self.tally.problems.pop(name, None)

    def _note(self, name: str, obstacle: Obstacle) -> None:
        if isinstance(obstacle, InTheWay):
            self.tally.in_the_way.add(name)
        else:
            self.tally.problems[name] = str(obstacle)
