"""What must change on a host so that it has a complete set and nothing else. Without I/O."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from launcher import protocol as p
from launcher.transfer.host.entries import parents_of
from launcher.transfer.share.series import HostListing, SeriesRecord, Synced, Version


class Installation(NamedTuple):
    """What to remove from one host and what to copy to it, so that it has the newest set."""

    removals: list[p.Removal]
    additions: list[Version]


def plan(series: SeriesRecord, listing: HostListing, expendable: Collection[str]) -> Installation:
    """`expendable` holds the contents that may be deleted. Whatever else is in the way will be set aside."""
    wanted = series.newest
    pinned = set(listing.listed.pinned)
    unlinked = {path for path, entry in listing.entries.items() if _must_be_unlinked(entry, wanted.get(path))}
    present = {
        path: entry for path, entry in listing.entries.items() if unlinked.isdisjoint(parents_of(path))
    }
    right = {path for path in present.keys() - unlinked if _is_right(series, present[path])}
    return Installation(
        removals=[
            p.Removal(path=path, stamp=entry["stamp"], may_go=series.content(entry["stamp"]) in expendable)
            for path, entry in present.items()
            if path not in right and (path in wanted or path not in pinned)
        ],
        additions=[version for path, version in wanted.items() if path not in right],
    )


def expendable(series: SeriesRecord, blobs: Collection[str], synced: Mapping[str, Synced]) -> set[str]:
    """The contents that the working folder has, or that a job has replaced, unless only a host has the set before."""
    unkept = [version for each in series.sets[-2:] for version in each.files if version.blob not in blobs]
    replaced = set(map(series.content, series.replaced)) - {
        series.content(each.entry["stamp"]) for each in unkept
    }
    return replaced | {each.content for each in synced.values()}


def to_identify(
    series: SeriesRecord, listings: Sequence[HostListing], synced: Mapping[str, Synced]
) -> dict[str, list[p.FileEntry]]:
    """For each folder, the files whose digests are needed: another file of that path and size may be the same."""
    alike: dict[tuple[str, int], set[str]] = {}
    for entry in [
        *(each.entry for each in series.newest.values()),
        *(e for s in listings for e in s.listed.entries),
    ]:
        if entry["stamp"] not in series.replaced:
            alike.setdefault((entry["path"], entry["size"]), set()).add(entry["stamp"])
    for path, each in synced.items():
        alike.setdefault((path, each.size), set()).add(each.content)
    wanted: dict[str, list[p.FileEntry]] = {}
    asked = series.digests.keys() | series.replaced
    for listing in listings:
        for entry in listing.listed.entries:
            if (
                entry["kind"] == "file"
                and entry["stamp"] not in asked
                and len(alike[entry["path"], entry["size"]]) > 1
            ):
                asked.add(entry["stamp"])
                wanted.setdefault(listing.folder_key, []).append(entry)
    return wanted


def holders(
    series: SeriesRecord, listings: Sequence[HostListing]
) -> dict[str, tuple[HostListing, p.FileEntry]]:
    """For each content, the first host that has it."""
    found: dict[str, tuple[HostListing, p.FileEntry]] = {}
    for listing in listings:
        for entry in listing.listed.entries:
            found.setdefault(series.content(entry["stamp"]), (listing, entry))
    return found


def _is_right(series: SeriesRecord, entry: p.FileEntry) -> bool:
    version = series.newest.get(entry["path"])
    if version and entry["kind"] == "folder":
        return version.entry["kind"] == "folder"
    return series.is_newest(entry["path"], entry["stamp"])


def _must_be_unlinked(entry: p.FileEntry, version: Version | None) -> bool:
    """Whether this host reaches a folder through a link that a job has since pointed elsewhere."""
    if not (version and entry["kind"] == "folder" and entry["link"]):
        return False
    is_relinked = version.attempt is not None and version.entry["link"] not in (None, entry["link"])
    return is_relinked or version.entry["kind"] != "folder"
