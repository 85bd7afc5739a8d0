"""Moving a complete set: from the hosts that wrote it to the launcher's store, and from there to every host."""

from collections.abc import Callable, Mapping, Sequence

from launcher import protocol as p
from launcher.common.threads import in_thread
from launcher.errors import HostError
from launcher.transfer.host.entries import disk_of, is_on_disk
from launcher.transfer.mover import FileError, Files, Move, Unreadable, local_files, move
from launcher.transfer.share import installing
from launcher.transfer.share.hosts import Connections, HostFailures, ShareHost, on_each
from launcher.transfer.share.series import (
    CompleteSet,
    HostListing,
    SeriesRecord,
    Synced,
    Version,
    folder_key_of,
)
from launcher.transfer.share.store import Store


class CannotKeep(Exception):
    """The launcher's disk has no room for a copy, or cannot be written."""


class Copier:
    """Does the I/O on files for one run. `listings` has the latest of each host that can be asked."""

    def __init__(self, store: Store, patterns: list[str]) -> None:
        self.hosts: list[ShareHost] = []
        self.listings: dict[ShareHost, HostListing] = {}
        self._store = store
        self.connections = Connections()
        self._patterns = patterns

    async def use(self, hosts: Sequence[ShareHost]) -> None:
        """Makes these the hosts, in the order of their ranks."""
        await self.connections.close()
        self.hosts = list(hosts)
        self.listings = {}

    @property
    def listings_by_rank(self) -> list[HostListing]:
        """The listings, in the order of the ranks."""
        return [self.listings[host] for host in self.hosts if host in self.listings]

    async def look_at(self, series: SeriesRecord, hosts: Sequence[ShareHost], may_fail: bool = False) -> None:
        """Lists these hosts anew."""

        async def look(host: ShareHost) -> None:
            request = p.ListShared(self._patterns, series.logs_in(folder_key_of(host.label, host.folder)))
            async with self.connections.to(host) as files:
                self.listings[host] = HostListing(
                    host.label, host.folder, await files.ask(request, p.SharedFiles)
                )

        await on_each(hosts, look, may_fail)

    async def identify(self, series: SeriesRecord, synced: Mapping[str, Synced]) -> None:
        """Has the hosts read those of their files that may be the same as another, for their digests."""
        wanted = installing.to_identify(series, self.listings_by_rank, synced)

        async def read(host: ShareHost) -> None:
            for entry in wanted.get(self.listings[host].folder_key, []):
                async with self.connections.to(host) as files:
                    content = await files.ask(p.DigestFile(entry), p.Content, entry["size"])
                series.digests[entry["stamp"]] = content.digest

        await on_each(list(self.listings), read)

    def unavailable(self, series: SeriesRecord, complete_set: CompleteSet) -> Sequence[Version]:
        """The files of a set that neither the store nor any host has."""
        held = installing.holders(series, self.listings_by_rank)
        return [each for each in self.unkept(complete_set) if series.content(each.entry["stamp"]) not in held]

    def unkept(self, complete_set: CompleteSet) -> Sequence[Version]:
        return [
            *{each.blob: each for each in complete_set.files if each.blob not in self._store.blobs}.values()
        ]

    async def keep(self, series: SeriesRecord, complete_set: CompleteSet) -> None:
        """Copies a set into the store, as far as the hosts have it. Raises CannotKeep, HostFailures or Unreadable."""
        store = self._store
        lacking = self.unkept(complete_set)
        sources = self._sources(series, lacking)
        try:
            disk = await in_thread(lambda: disk_of(store.path))
            # A job on the launcher's own disk needs room for its next save.
            spare = sum(each.entry["size"] for each in lacking if is_on_disk(each.entry["stamp"], disk))
            async with local_files(store.path) as target:
                await target.ask(
                    p.ReserveRoom({each.blob: each.entry["size"] for each in lacking}, spare), p.Done
                )
                for host, files in sources.items():
                    additions = [store.entry_of(version) for version, _ in files]
                    await self._move_from(series, host, files, target, store.entry_of)
                    await target.ask(p.PlaceFiles([], additions, []), p.Placed, _size(additions))
                    store.blobs |= {version.blob for version, _ in files}
        except (FileError, OSError) as error:
            raise CannotKeep(error.strerror or str(error)) from None
        except HostError as error:
            raise CannotKeep(error.problem) from None

    async def install(self, series: SeriesRecord, host: ShareHost, plan: installing.Installation) -> p.Placed:
        """Gives a host the newest set. Nothing changes there unless all of it has arrived."""
        store = self._store
        additions = [each.entry for each in plan.additions]
        files = [each for each in plan.additions if each.is_file]
        kept = [each for each in files if each.blob in store.blobs]
        sources = self._sources(series, [each for each in files if each.blob not in store.blobs])
        async with self.connections.to(host) as target:
            await target.ask(
                p.ReserveRoom({each.entry["path"]: each.entry["size"] for each in files}), p.Done
            )
            if kept:
                await self._move_from_store(series, kept, target)
            for source, held in sources.items():
                await self._move_from(series, source, held, target, lambda version: version.entry)
            request = p.PlaceFiles(plan.removals, additions, self._patterns)
            placed = await target.ask(request, p.Placed, _size(additions))
        for each in files:
            series.digests[placed.stamps[each.entry["path"]]] = series.content(each.entry["stamp"])
        return placed

    def _sources(
        self, series: SeriesRecord, versions: Sequence[Version]
    ) -> Mapping[ShareHost, Sequence[tuple[Version, p.FileEntry]]]:
        hosts = {folder_key_of(host.label, host.folder): host for host in self.listings}
        held = installing.holders(series, self.listings_by_rank)
        sources: dict[ShareHost, list[tuple[Version, p.FileEntry]]] = {}
        for version in versions:
            if holder := held.get(series.content(version.entry["stamp"])):
                sources.setdefault(hosts[holder[0].folder_key], []).append((version, holder[1]))
        return sources

    async def _move_from(
        self,
        series: SeriesRecord,
        host: ShareHost,
        files: Sequence[tuple[Version, p.FileEntry]],
        target: Files,
        name: Callable[[Version], p.FileEntry],
    ) -> None:
        moves = [
            Move(entry, name(version), series.digests.get(version.entry["stamp"], ""))
            for version, entry in files
        ]
        try:
            async with self.connections.to(host) as source:
                digests = await move(source, target, moves)
        except HostError as error:
            if error.reached:  # a source that answers says what is wrong with a file in another way
                raise
            raise HostFailures([(host, error)]) from None
        series.digests |= {
            version.entry["stamp"]: digest for (version, _), digest in zip(files, digests, strict=True)
        }

    async def _move_from_store(
        self, series: SeriesRecord, versions: Sequence[Version], target: Files
    ) -> None:
        store = self._store
        moves = [
            Move(store.entry_of(each), each.entry, series.digests.get(each.entry["stamp"], ""))
            for each in versions
        ]
        try:
            async with local_files(store.path) as source:
                digests = await move(source, target, moves)
        except Unreadable as error:
            damaged = series.newest[error.path].blob
            await in_thread(lambda: store.discard(damaged))
            raise
        series.digests |= {
            each.entry["stamp"]: digest for each, digest in zip(versions, digests, strict=True)
        }


def _size(entries: Sequence[p.FileEntry]) -> int:
    return sum(each["size"] for each in entries)
