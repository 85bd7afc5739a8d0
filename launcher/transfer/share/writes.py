"""Learning who wrote what, by comparing each host's listing with its last one. Without I/O."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.transfer.host.entries import parents_of
from launcher.transfer.share.line import Line, OpenAttempt, Seen, Version


class Writes(NamedTuple):
    """What an attempt has done to the newest whole set."""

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


def compare(line: Line, attempt: OpenAttempt, listings: Sequence[Seen]) -> Writes:
    """`listings` are in the order of the ranks. Of several hosts that have written one path, the first wins."""
    order = list(attempt.host_by_folder.values())
    written: dict[str, Version] = {}
    deleted: set[str] = set()
    for seen in listings:
        before = line.folders[seen.folder_key].stamps
        now = seen.entries
        deleted |= {path for path in before.keys() - seen.stamps.keys() if line.is_newest(path, before[path])}
        for path, entry in now.items():
            if before.get(path) == entry["stamp"] or path in written:
                continue
            old = line.newest.get(path)
            if old and line.is_newest(path, entry["stamp"]):
                written[path] = old
            elif not (old and path not in deleted and _outranks(old, seen.host, attempt, order)):
                written[path] = Version.of(entry, attempt.run, attempt.number, seen.host)
    versions = apply(line.newest, written, deleted)
    changed = [path for path in line.newest if versions.get(path) is not line.newest[path]]
    return Writes(
        versions=versions,
        saved=[
            path
            for path, version in versions.items()
            if version is not line.newest.get(path) and version.entry["kind"] != "folder"
        ],
        removed=[
            path for path in changed if path not in versions and line.newest[path].entry["kind"] != "folder"
        ],
        replaced=[line.newest[path].entry["stamp"] for path in changed if path in written or path in deleted],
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
