"""Bringing a host's private copy of the working folder up to date, before its agent starts there."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator

from launcher import protocol as p
from launcher import wording
from launcher.common.threads import in_thread
from launcher.errors import Refused
from launcher.record.folder import runs_dir
from launcher.supervisor import oneshot
from launcher.supervisor.options import Options
from launcher.sync.selection import Selection, select
from launcher.sync.snapshot import Snapshot
from launcher.transport.dialer import Dialer
from launcher.transport.here import current_folder
from launcher.transport.stream import HostError, Stream

_TURN_TIMEOUT = 900.0  # hosts that share a home take turns
_STUCK_AFTER = 120.0
_BACKLOG = 2 << 20


def select_files(options: Options) -> Selection:
    own = filter(
        None, [runs_dir(), options.run_dir, options.sync_dir and os.path.expanduser(options.sync_dir)]
    )
    selection = select(current_folder(), options.sync_include, list(own))
    command = options.command
    if command and command.kind in ("script", "program"):
        target = os.path.normpath(command.target)
        if left_out := [n for n in selection.ignored if f"{target}/".startswith(n.rstrip("/") + "/")]:
            remedy = f"Add --sync-include {left_out[0]}"
            raise Refused(f"--sync would leave out {command.target}, since .gitignore lists it\n  {remedy}")
    return selection


class SyncSender:
    def __init__(self, selection: Selection, options: Options) -> None:
        """Blocks while it reads the files."""
        self.folders: dict[str, str] = {}
        self.selection = selection
        self._snapshot = Snapshot(selection)
        self._root = options.sync_dir
        self._sent: dict[str, tuple[int, int]] = {}
        self._remarks: dict[str, list[str]] = {}

    @contextlib.asynccontextmanager
    async def deliver(self, dialer: Dialer) -> AsyncIterator[str]:
        """Points the dialer at the copy, and holds its lease until the agent has taken one. Yields the lease."""
        stream = await oneshot.dial(dialer)
        try:
            synced = await self._send(stream, dialer.host.label)
            dialer.startup = dialer.startup._replace(workdir=synced.folder)
            yield synced.lease
            stream.pipe.write(p.encode(p.Exit()))
            await stream.close(1)
        finally:
            stream.abort()

    def take_news(self) -> list[tuple[str, str]]:
        """What there is to say about the deliveries since the last call, each with its level."""
        sent, remarks, self._sent, self._remarks = self._sent, self._remarks, {}, {}
        hosts: dict[tuple[int, int], list[str]] = {}
        for host, amount in sorted(sent.items()):
            hosts.setdefault(amount, []).append(host)
        news = [
            (f"sync: sent {wording.count(files, 'file')} ({wording.size(size)}) to {wording.some(names)}", "")
            if files
            else (f"sync: {wording.some(names)} needed nothing", "")
            for (files, size), names in sorted(hosts.items(), reverse=True)
        ]
        return news + [(f"on {wording.some(names)}, {text}", "warning") for text, names in remarks.items()]

    def close(self) -> None:
        self._snapshot.close()

    async def _send(self, stream: Stream, host: str) -> p.Synced:
        entries = self._snapshot.entries
        answer = await oneshot.exchange(
            stream, p.Sync(self._root, self._snapshot.name, entries), _TURN_TIMEOUT
        )
        if isinstance(answer, p.Wanted):
            chunks = self._snapshot.chunks(answer.entries)
            while not stream.pipe.closed and (chunk := await in_thread(lambda: next(chunks, b""))):
                stream.pipe.write(p.encode(p.Chunk(0), chunk))
                await _until_sent(stream)
            self._sent[host] = len(answer.entries), sum(entries[index]["size"] for index in answer.entries)
            answer = await oneshot.exchange(stream, p.Commit(), _TURN_TIMEOUT)
        assert isinstance(answer, p.Synced)
        if answer.error:
            remedy = "Free some space there, or choose another place with --sync-dir."
            raise HostError(f"cannot copy the folder: {answer.error}", remedy, reached=True)
        self.folders[host] = answer.folder
        for text in _remarks(answer):
            self._remarks.setdefault(text, []).append(host)
        return answer


def _remarks(synced: p.Synced) -> list[str]:
    kept = f"the job uses what an earlier one wrote over {wording.some(synced.kept)}"
    moved = (
        f"an earlier job's {wording.some(synced.displaced)} stood in the way, and went to\n  {synced.attic}"
    )
    return [kept] * bool(synced.kept) + [moved] * bool(synced.displaced)


async def _until_sent(stream: Stream) -> None:
    backlog, moved = stream.pipe.backlog, time.monotonic()
    while stream.pipe.backlog > _BACKLOG:
        await asyncio.sleep(0.01)
        if stream.pipe.backlog < backlog:
            backlog, moved = stream.pipe.backlog, time.monotonic()
        elif time.monotonic() - moved > _STUCK_AFTER:
            raise HostError("the copy of the folder got stuck", "Check the host's disk and the network.")
