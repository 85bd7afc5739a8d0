"""Learning who wrote what, by comparing each host's listing with its last one. Without I/O."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.transfer.host.entries import parents_of
from launcher.transfer.share.series import HostListing, OpenAttempt, SeriesRecord, Version


class Writes(NamedTuple):
    """What an attempt has done to the newest complete set."""

    versions: dict[str, Version]
    """The state that results."""
    saved: list[str]
    """The files and links that were written."""
    removed: list[str]
    replaced: list[str]
    """The stamps of the versions that were overwritten or deleted."""

    @property
    def is_empty(self) -> bool:
        """New folders alone are no change, since a save begins with one."""
        return not (self.saved or self.removed)


def compare(series: SeriesRecord, attempt: OpenAttempt, listings: Sequence[HostListing]) -> Writes:
    """`listings` are in the order of the ranks. Of several hosts that have written one path, the first wins."""
    order = list(attempt.host_by_folder.values())
    written: dict[str, Version] = {}
    deleted: set[str] = set()
    for listing in listings:
        before = series.folders[listing.folder_key].stamps
        now = listing.entries
        deleted |= {
            path for path in before.keys() - listing.stamps.keys() if series.is_newest(path, before[path])
        }
        for path, entry in now.items():
            if before.get(path) == entry["stamp"] or path in written:
                continue
            old = series.newest.get(path)
            if old and series.is_newest(path, entry["stamp"]):
                written[path] = old
            elif not (old and path not in deleted and _outranks(old, listing.host, attempt, order)):
                written[path] = Version.of(entry, attempt.run, attempt.number, listing.host)
    versions = apply(series.newest, written, deleted)
    changed = [path for path in series.newest if versions.get(path) is not series.newest[path]]
    return Writes(
        versions=versions,
        saved=[
            path
            for path, version in versions.items()
            if version is not series.newest.get(path) and version.entry["kind"] != "folder"
        ],
        removed=[
            path for path in changed if path not in versions and series.newest[path].entry["kind"] != "folder"
        ],
        replaced=[
            series.newest[path].entry["stamp"] for path in changed if path in written or path in deleted
        ],
    )


def apply(
    base: dict[str, Version], written: dict[str, Version], deleted: Collection[str]
) -> dict[str, Version]:
    """A folder that one host has deleted goes with all that other hosts had put into it."""
    versions = {
        path: version
        for path, version in base.items()
        if not any(each in deleted for each in (*parents_of(path), path))
    }
    versions |= written
    no_folders = {path for path, version in versions.items() if version.entry["kind"] != "folder"}
    return {path: versions[path] for path in sorted(versions) if no_folders.isdisjoint(parents_of(path))}


def _outranks(old: Version, host: str, attempt: OpenAttempt, order: list[str]) -> bool:
    """Whether a host with lower ranks has written that version earlier in this attempt."""
    is_of_this_attempt = (old.run, old.attempt) == (attempt.run, attempt.number)
    return is_of_this_attempt and old.host in order[: order.index(host)]
