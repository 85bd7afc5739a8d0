"""`launch fetch`: deciding which source each of a run's files comes from, and bringing it home."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher import protocol as p
from launcher.common.threads import in_thread
from launcher.transfer.destination import Destination, InTheWay, Obstacle, state_of
from launcher.transfer.host.entries import parents_of
from launcher.transfer.host.logs import has_a_logs_name
from launcher.transfer.host.patterns import covers
from launcher.transfer.mover import Files, Piece
from launcher.transfer.share.series import SeriesRecord, Version
from launcher.transfer.share.store import Store

STORE = "the launcher's copy"


class Wanted(NamedTuple):
    """A file that is to be fetched."""

    name: str
    entry: p.FileEntry
    digest: str = ""


@dataclass
class FetchPlan:
    """Which files come from where, and which are left out."""

    sources: dict[str, list[Wanted]] = field(default_factory=dict)
    """For each host, and for `STORE`."""
    found: set[str] = field(default_factory=set)
    """Of the paths that were asked for."""
    later: set[str] = field(default_factory=set)
    """Left out, since a later run wrote them."""
    synced: set[str] = field(default_factory=set)
    """Left out, since they are the working folder's own."""
    being_written: set[str] = field(default_factory=set)
    not_in_the_set: set[str] = field(default_factory=set)
    """Shared files that are no part of the run's newest complete set."""
    other_versions: dict[str, list[str]] = field(default_factory=dict)
    """For each host, the files that it has in another state than the one that is taken."""


def knows_the_newest(series: SeriesRecord, has_launcher: bool) -> bool:
    """Whether the record of `--share` is a better guide than the hosts. It is not if its launcher died early."""
    has_seen_the_end = series.attempt is None or not series.attempt.is_unseen
    has_gap = bool(series.attempt and series.attempt.has_gap)
    return bool(series.origin) and (has_seen_the_end or (has_launcher and not has_gap))


def plan_fetch(
    run: str,
    paths: Sequence[str],
    results: Mapping[str, p.Results],
    series: SeriesRecord | None,
    store: Store,
    is_complete: bool,
) -> FetchPlan:
    """`results` are those of the hosts that answered, the first host's first. `is_complete` says that all did.

    Of the files that `--share` names, the run's newest complete set is taken, each file from wherever it is.
    """
    plan = FetchPlan()
    plan.found = {path for each in results.values() for path in paths if path not in each.missing}
    offers: dict[str, list[tuple[str, p.ResultFile]]] = {}
    for host, each in results.items():
        for file in each.files:
            offers.setdefault(file["name"], []).append((host, file))
    taken = {}
    if series and series.sets:
        taken = _take_complete_set(plan, run, paths, offers, series, store, is_complete)
    if series:
        contents = {series.content(each.entry["stamp"]) for each in series.newest.values()}
    else:
        contents = set()
    for name, offered in offers.items():
        own = [(host, file) for host, file in offered if file["writer"] in ("this", "earlier")]
        own.sort(key=lambda each: each[1]["writer"] != "this")
        if name in taken:
            pass
        elif not own:
            if any(file["writer"] == "later" for _, file in offered):
                plan.later.add(name)
            else:
                plan.synced.add(name)
        elif any(file["is_open"] for _, file in offered):  # on a shared disk, only the writer's host knows
            plan.being_written.add(name)
        elif series and _is_stray(series, name, own[0][1]["entry"], contents):
            if own[0][1]["entry"]["stamp"] not in series.replaced:
                plan.not_in_the_set.add(name)
        else:
            taken[name] = own[0][1]["entry"]
            plan.sources.setdefault(own[0][0], []).append(Wanted(name, taken[name]))
        if name in taken:
            for host, file in own:
                if state_of(file["entry"]) != state_of(taken[name]) and not _is_known(
                    series, name, file["entry"]
                ):
                    plan.other_versions.setdefault(host, []).append(name)
    return plan


def _take_complete_set(
    plan: FetchPlan,
    run: str,
    paths: Sequence[str],
    offers: Mapping[str, list[tuple[str, p.ResultFile]]],
    series: SeriesRecord,
    store: Store,
    is_complete: bool,
) -> dict[str, p.FileEntry]:
    """Plans the newest set of which every file can be had. Returns its files by name."""

    def holder_of(name: str, version: Version) -> tuple[str, p.FileEntry] | None:
        for host, file in offers.get(name, []):
            if series.content(file["entry"]["stamp"]) == series.content(version.entry["stamp"]):
                return host, file["entry"]
        if version.blob in store.blobs or not version.is_file:
            return STORE, store.entry_of(version)
        return None

    def is_wanted(path: str, version: Version) -> bool:
        if version.entry["kind"] == "folder":
            return False
        if paths:  # a link that is named is followed
            return covers(paths, path) and (version.is_file or path not in map(os.path.normpath, paths))
        is_own = (
            version.run == run and version.attempt is not None and path == _name_of(path, series.patterns)
        )
        return is_own or path in offers or not is_complete

    for complete_set in reversed(series.sets):
        versions = {
            _name_of(path, series.patterns): version
            for path, version in complete_set.versions.items()
            if is_wanted(path, version)
        }
        holders = {name: holder_of(name, version) for name, version in versions.items()}
        if all(holders.values()):
            for name, holder in holders.items():
                assert holder
                digest = series.digests.get(versions[name].entry["stamp"], "")
                plan.sources.setdefault(holder[0], []).append(Wanted(name, holder[1], digest))
                plan.found |= {path for path in paths if covers([path], versions[name].entry["path"])}
            return {name: holder[1] for name, holder in holders.items() if holder}
    return {}


def _name_of(path: str, patterns: Sequence[str]) -> str:
    """A path outside the job's folder begins with the last part of what was named."""
    if not (os.path.isabs(path) or path.startswith("..")):
        return path
    top = next((each for each in [*parents_of(path), path] if covers(patterns, each)), path)
    return os.path.relpath(path, os.path.dirname(top))


def _is_stray(series: SeriesRecord, name: str, entry: p.FileEntry, contents: set[str]) -> bool:
    """Whether a shared file is none of the newest set's, whose `contents` these are."""
    found_logs = [series.logs]
    if series.attempt:
        found_logs += series.attempt.logs.values()
    is_log = has_a_logs_name(name) or any(name in each for each in found_logs)
    is_shared = covers(series.patterns, name) and not is_log
    return is_shared and series.content(entry["stamp"]) not in contents


def _is_known(series: SeriesRecord | None, name: str, entry: p.FileEntry) -> bool:
    """Whether this is the newest version, or one that the job has replaced."""
    if series is None:
        return False
    return series.is_newest(name, entry["stamp"]) or entry["stamp"] in series.replaced


class Fetch:
    """Brings files home from one source after another."""

    def __init__(self, destination: Destination, show: Callable[[str, int, int], None]) -> None:
        """`show` gets a source's name, and how many of its bytes are here out of how many."""
        self.fetched: dict[str, int] = {}
        """Each file's size."""
        self.present: set[str] = set()
        self.in_the_way: set[str] = set()
        self.problems: dict[str, str] = {}
        self.received = 0
        """Bytes, without those that an earlier try had brought."""
        self._destination = destination
        self._show = show

    async def take(self, source: str, wanted: Sequence[Wanted], files: Files) -> bool:
        """Returns whether every file could be read. Raises HostError, or OSError for the destination."""
        starts = await in_thread(lambda: self._starts(wanted))
        done = sum(start for _, start in starts)
        total = sum(each.entry["size"] for each, _ in starts)
        queue = [(each, start) for each, start in reversed(starts) if each.entry["link"] is None]
        is_whole = True
        try:
            async for piece in files.read([(each.entry, start) for each, start in reversed(queue)]):
                current = queue[-1][0]
                if piece.error or piece.digest:
                    queue.pop()
                is_whole &= await in_thread(functools.partial(self._keep, current, piece))
                done += len(piece.data)
                self.received += len(piece.data)
                self._show(source, done, total)
        finally:
            self._destination.pause()
        for link in [each for each, _ in starts if each.entry["link"] is not None]:
            self._keep(link, Piece(link.entry, 0, b""))
        return is_whole

    def _starts(self, wanted: Sequence[Wanted]) -> list[tuple[Wanted, int]]:
        starts = []
        for each in [each for each in wanted if each.name not in self.fetched]:
            try:
                start = self._destination.start_of(each.name, each.entry)
                if start is None:
                    self.present.add(each.name)
                else:
                    starts.append((each, start))
            except Obstacle as obstacle:
                self._note(each.name, obstacle)
        return starts

    def _keep(self, wanted: Wanted, piece: Piece) -> bool:
        """Returns False if the file could not be read."""
        name = wanted.name
        is_damaged = bool(piece.digest) and wanted.digest not in ("", piece.digest)
        try:
            if piece.error or is_damaged:
                raise Obstacle(piece.error or "it has been damaged since it was saved")
            if self._destination.write(name, piece):
                self.fetched[name] = piece.entry["size"]
                self.problems.pop(name, None)
        except Obstacle as obstacle:
            self._note(name, obstacle)
            return isinstance(obstacle, InTheWay)
        return True

    def _note(self, name: str, obstacle: Obstacle) -> None:
        if isinstance(obstacle, InTheWay):
            self.in_the_way.add(name)
        else:
            self.problems[name] = str(obstacle)
