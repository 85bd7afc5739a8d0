"""The words in which `--share` asks the user to choose."""

from collections.abc import Sequence

from launcher import wording
from launcher.errors import Refused
from launcher.transfer.share.series import CompleteSet, HostListing, Version

HOSTS, NONE = "hosts", "none"


def refusal(
    patterns: Sequence[str],
    reasons: Sequence[str],
    sets: Sequence[tuple[CompleteSet, str]],
    listings: Sequence[HostListing],
) -> Refused:
    """`sets` are those that can be had, each with a few words on its run."""
    rows = [
        (complete_set.name, describe(complete_set) + (f" by {about}" if about else ""))
        for complete_set, about in sets
        if complete_set.files
    ]
    held = {listing.listed.signature: listing for listing in reversed(listings) if _files_of(listing)}
    shown = [listing for listing in listings if listing in held.values()][:8]
    rows += [
        (listing.host, f"only what it has now: {wording.some(_files_of(listing), 3)}") for listing in shown
    ]
    if len(shown) > 1:
        rows.append((HOSTS, "what all hosts have now, together, as for shards"))
    rows.append((NONE, "start without them"))
    width = max(len(name) for name, _ in rows)
    lines = [
        f"--share cannot tell which {wording.some(patterns)} the job should get",
        *(f"  {reason}" for reason in reasons[:6]),
        "  Launch it again with one of these. What you do not choose is kept.",
        *(f"    --share-from {name:{width}}  {text}" for name, text in rows),
    ]
    return Refused("\n".join(lines))


def describe(complete_set: CompleteSet) -> str:
    saved = [complete_set.versions[path] for path in complete_set.saved]
    size = wording.size(sum(each.entry["size"] for each in complete_set.files))
    if not saved:
        return f"{wording.count(len(complete_set.files), 'file')} ({size})"
    how = "found" if saved[0].attempt is None else "saved"
    hosts = wording.some(sorted({each.host for each in saved}), 3)
    return f"{wording.some(complete_set.saved, 2)} ({size} in all), {how} on {hosts}"


def whereabouts(missing: Sequence[Version]) -> str:
    paths = [each.entry["path"] for each in missing]
    hosts = sorted({each.host for each in missing})
    return f"the newest {wording.some(paths, 3)} is only on {wording.some(hosts)}"


def _files_of(listing: HostListing) -> list[str]:
    return [path for path, entry in listing.entries.items() if entry["kind"] != "folder"]
