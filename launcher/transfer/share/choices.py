"""The words in which `--share` asks the user to choose."""

from collections.abc import Sequence

from launcher import wording
from launcher.errors import Refused
from launcher.transfer.share.line import Seen, Version, WholeSet

HOSTS, NONE = "hosts", "none"


def refusal(
    patterns: Sequence[str],
    reasons: Sequence[str],
    sets: Sequence[tuple[WholeSet, str]],
    listings: Sequence[Seen],
) -> Refused:
    """`sets` are those that can be had, each with a few words on its run."""
    rows = [
        (whole.name, describe(whole) + (f" by {about}" if about else ""))
        for whole, about in sets
        if whole.files
    ]
    held = {seen.listed.signature: seen for seen in reversed(listings) if _files_of(seen)}
    shown = [seen for seen in listings if seen in held.values()][:8]
    rows += [(seen.host, f"only what it has now: {wording.some(_files_of(seen), 3)}") for seen in shown]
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


def describe(whole: WholeSet) -> str:
    saved = [whole.versions[path] for path in whole.saved]
    size = wording.size(sum(each.entry["size"] for each in whole.files))
    if not saved:
        return f"{wording.count(len(whole.files), 'file')} ({size})"
    how = "found" if saved[0].attempt is None else "saved"
    hosts = wording.some(sorted({each.host for each in saved}), 3)
    return f"{wording.some(whole.saved, 2)} ({size} in all), {how} on {hosts}"


def whereabouts(missing: Sequence[Version]) -> str:
    paths = [each.entry["path"] for each in missing]
    hosts = sorted({each.host for each in missing})
    return f"the newest {wording.some(paths, 3)} is only on {wording.some(hosts)}"


def _files_of(seen: Seen) -> list[str]:
    return [path for path, entry in seen.entries.items() if entry["kind"] != "folder"]
