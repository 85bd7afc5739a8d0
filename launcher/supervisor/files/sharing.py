"""`--share`: rank 0's host has the true files. The launcher keeps a copy, and the other hosts get one."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager

from launcher import protocol as p
from launcher import wording
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.errors import Refused
from launcher.supervisor.files.remote import RemoteFiles, open_files
from launcher.supervisor.files.store import Store
from launcher.supervisor.link import Link
from launcher.supervisor.pool import HostPool
from launcher.transport.stream import HostError

_LOOK_INTERVAL = 1.0
_QUIET = 2.0  # a checkpoint of several files has gaps between them
_LONGEST_PAUSE = 60.0
_NEVER_AT_REST = 600.0
_TRIES = 3


def to_send(
    ours: Sequence[p.FileEntry], theirs: Sequence[p.FileEntry], keep_newer: bool
) -> list[p.FileEntry]:
    """Those of our files that a host lacks, or has in another state."""
    present = {each["path"]: each for each in theirs}

    def is_needed(entry: p.FileEntry) -> bool:
        other = present.get(entry["path"])
        is_kept = other and keep_newer and other["mtime_ns"] > entry["mtime_ns"]
        return not other or not (is_kept or p.stamp_of(other) == p.stamp_of(entry))

    return list(filter(is_needed, ours))


class Sharing:
    def __init__(self, paths: Sequence[str], store: Store, pool: HostPool) -> None:
        self._paths = list(paths)
        self._names = wording.some(paths)
        self._store = store
        self._pool = pool
        self._source: Link | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._said: set[str] = set()

    async def spread(self) -> None:
        """Gives every host the files, before an attempt."""
        await self.stop()
        pool, (first, *others) = self._pool, self._pool.links
        self._refuse_a_copy_of_itself(first)
        try:
            if first is not self._source and (stored := await in_thread(self._store.files)):
                # On a disk that the hosts do share, the lost host's last checkpoint is there already.
                await self._send(stored, [first], "the launcher's copy", keep_newer=True)
            self._source = first
            (files,) = await pool.on_each(self._list, [first])
            lists = await pool.on_each(self._list, others) if files else []
            if lacking := [
                link for link, theirs in zip(others, lists, strict=False) if to_send(files, theirs, False)
            ]:
                (files,) = await pool.on_each(self._copy_now, [first])
                await self._send(files, lacking, first.host.label, keep_newer=False)
        except OSError as error:
            raise Refused(
                f"{self._cannot_keep(error)}\n  Put the run's folder elsewhere with --run-dir."
            ) from None

    def keep_a_copy(self) -> None:
        """Follows rank 0's host in the background, until `stop`."""
        self._source = self._pool.links[0]
        self._keeping = asyncio.create_task(self._follow(self._source))

    async def copy_once_more(self) -> None:
        """For the next allocation, whose nodes may be others."""
        await self.stop()
        try:
            await self._copy_now(self._pool.links[0])
        except (HostError, OSError) as error:
            self._warn(f"the last state of {self._names} could not be copied: {error}")

    async def stop(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])

    async def close(self, is_still_needed: bool) -> None:
        await self.stop()
        if not is_still_needed:
            with debuglog.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(in_thread(self._store.remove), _LONGEST_PAUSE)

    def _refuse_a_copy_of_itself(self, first: Link) -> None:
        for path in self._paths:
            folder = os.path.join(first.hello.workdir, os.path.expanduser(path))
            if self._store.path.startswith(os.path.join(os.path.normpath(folder), "")):
                raise Refused(f"--share {path} holds the run's own folder\n  Name only the checkpoints.")

    def _open(self, link: Link) -> AbstractAsyncContextManager[RemoteFiles]:
        return open_files(link.dialer, link.hello.workdir, link.hello.python)

    async def _list(self, link: Link) -> list[p.FileEntry]:
        async with self._open(link) as remote:
            return (await remote.ask(p.ListFiles(self._paths), p.FileList)).files

    async def _copy_now(self, link: Link) -> list[p.FileEntry]:
        async with self._open(link) as remote:
            for _ in range(_TRIES):
                files = (await remote.ask(p.ListFiles(self._paths), p.FileList)).files
                if not files or await self._store.take(files, remote.read):
                    return files
        raise HostError(
            f"{self._names} cannot be read, or keeps changing", "Is another job writing there?", reached=True
        )

    async def _send(self, files: list[p.FileEntry], links: list[Link], source: str, keep_newer: bool) -> None:
        async def send(link: Link) -> None:
            async with self._open(link) as remote:
                theirs = (await remote.ask(p.ListFiles(self._paths), p.FileList)).files
                if needed := to_send(files, theirs, keep_newer):
                    size = wording.size(sum(each["size"] for each in needed))
                    self._pool.say(
                        f"share: copying {self._names} ({size}) from {source} to {link.host.label}", ""
                    )
                    await remote.write(self._store.read([(each, 0) for each in needed]))

        await self._pool.on_each(send, links)

    async def _follow(self, link: Link) -> None:
        pause = _LOOK_INTERVAL
        while True:
            try:
                async with self._open(link) as remote:
                    await self._copy_each_change(remote)
            except HostError as error:  # whether the host is lost is for others to find out
                debuglog.passed_over()
                if error.reached:
                    self._warn(f"no copy of {self._names} can be kept: {link.host.label}: {error}")
            except OSError as error:
                self._warn(text := self._cannot_keep(error))
                self._pool.when_short("disk", text)
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))

    async def _copy_each_change(self, remote: RemoteFiles) -> None:
        clock, kept = self._pool.clock, await in_thread(self._store.files)
        current_at, seen, seen_at = clock.now(), None, 0.0
        while True:
            began = clock.now()
            found = await remote.ask(p.ListFiles(self._paths), p.FileList)
            seen, seen_at = found.files, seen_at if found.files == seen else began
            is_one_file = len(self._paths) == 1 and [each["path"] for each in seen] == [
                os.path.normpath(*self._paths)
            ]
            is_at_rest = is_one_file or max(found.age, began - seen_at) >= _QUIET
            if seen and seen != kept and is_at_rest:
                if (await remote.ask(p.FindWriters(), p.Matched)).found:
                    debuglog.debug(f"{self._names} is being written, so it is not copied now")
                elif await self._store.take(seen, remote.read):
                    kept = seen
            if not seen or seen == kept:
                current_at = clock.now()
            elif clock.now() > current_at + _NEVER_AT_REST:
                remedy = "Keep logs, and other files that are always being written, out of it."
                self._warn(f"{self._names} is never at rest, so no recent copy of it is kept\n  {remedy}")
            # Looking and copying take at most half of the time.
            await asyncio.sleep(min(_LONGEST_PAUSE, max(_LOOK_INTERVAL, clock.now() - began)))

    def _cannot_keep(self, error: OSError) -> str:
        return f"cannot keep a copy of {self._names} in {self._store.path}: {error.strerror or error}"

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._pool.say(text, "warning")
