"""What a new launch starts from: the newest set of its line with the user's edits, or a choice. Without I/O."""

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from launcher import protocol as p
from launcher import wording
from launcher.errors import Refused
from launcher.transfer.host.patterns import covers
from launcher.transfer.share import writes
from launcher.transfer.share.line import Line, Seen, Synced, Version, WholeSet


class Relative(NamedTuple):
    """Another run from the same working folder that had `--share`."""

    run: str
    name: str | None
    about: str
    """When it began, and how it ended."""
    store: str
    blobs: Collection[str]
    line: Line
    is_live: bool
    has_launcher: bool
    is_followed_by_a_failure: bool
    """A later run without `--share` has not succeeded, and so may have left half a checkpoint."""

    @property
    def ancestors(self) -> dict[str, int]:
        """As in its line. What it may have saved while no launcher was listening counts as one more set."""
        attempt = self.line.attempt
        if attempt and attempt.is_unseen and not self.has_launcher:
            return self.line.ancestors | {f"{self.run} unseen": 1}
        return self.line.ancestors


class Launch(NamedTuple):
    """What a launch knows before it has looked at its hosts."""

    run: str
    origin: str
    patterns: list[str]
    choice: str | None = None
    relatives: Sequence[Relative] = ()
    synced: Mapping[str, Synced] | None = None
    own_folder_id: str = ""
    """Of the folder in which the user has typed the command."""


class Changes(NamedTuple):
    """How the hosts' files differ from the line's record, where no attempt accounts for it."""

    written: dict[str, Version]
    deleted: set[str]
    doubts: list[str]


def synced_among(entries: Sequence[p.SyncEntry], patterns: Sequence[str]) -> dict[str, Synced]:
    """Those of the working folder's files and links that are shared."""
    synced = {}
    for each in entries:
        if each["kind"] != "folder" and covers(patterns, each["path"]):
            if each["kind"] == "link":
                content = f"link:{each['content']}"
            else:
                content = each["content"]
            synced[each["path"]] = Synced(content, each["size"], is_fetched=each["yields_to"] is not None)
    return synced


def relatives_of(launch: Launch) -> list[Relative]:
    """Those that have shared any of the same files, the oldest first."""

    def overlaps(line: Line) -> bool:
        files = [path for path, each in line.newest.items() if each.entry["kind"] != "folder"]
        return bool(set(line.patterns) & set(launch.patterns)) or any(
            covers(launch.patterns, each) for each in files
        )

    found = [each for each in launch.relatives if each.line.origin == launch.origin and overlaps(each.line)]
    return sorted(found, key=lambda each: each.line.generation)


def heads_of(relatives: Sequence[Relative]) -> list[Relative]:
    """The runs whose sets no other run has gone on from. There are several if runs have overlapped."""
    heads: list[Relative] = []
    for each in reversed(relatives):
        if not any(_descends(head, each) for head in heads):
            heads = [head for head in heads if not _descends(each, head)] + [each]
    return heads


def go_on_from(parent: Relative | None, launch: Launch) -> Line:
    """This run's record, as a copy of its predecessor's."""
    if parent:
        line = copy.deepcopy(parent.line)
    else:
        line = Line(launch.run, launch.origin, launch.patterns)
    line.run = launch.run
    line.generation = 1 + max((each.line.generation for each in launch.relatives), default=0)
    if parent and not parent.is_live and line.patterns == launch.patterns:
        line.elders.append(parent.store)
    else:
        line.elders = []
    if parent and parent.is_live:
        line.leave_attempt()
    elif parent:
        line.ancestors = dict(parent.ancestors)
    for other in reversed(
        relatives_of(launch)
    ):  # what an overlapping run has left in its own folders is no edit
        is_open = other.line.attempt.host_by_folder if other.line.attempt else {}
        for key, state in other.line.folders.items():
            line.folders.setdefault(key, state._replace(is_left_open=state.is_left_open or key in is_open))
    if line.patterns != launch.patterns:
        line.patterns = launch.patterns
        line.sets = [narrowed(each, launch.patterns) for each in line.sets]
        for key, state in line.folders.items():
            stamps = {path: stamp for path, stamp in state.stamps.items() if covers(launch.patterns, path)}
            line.folders[key] = state._replace(stamps=stamps)
    return line


def unseen_saves(line: Line, listings: Sequence[Seen]) -> list[str]:
    """Reasons to think that the open attempt has saved more than these hosts and the record show."""
    if not (line.attempt and line.attempt.is_unseen):
        return []
    present = {seen.folder_key for seen in listings if line.state_of(seen)}
    folders = {line.folders[key].folder_id for key in line.attempt.host_by_folder.keys() & present}
    absent = [key for key in line.attempt.host_by_folder if line.folders[key].folder_id not in folders]
    if absent:
        return [f"run {line.attempt.run} may have saved more than is on record, in {wording.some(absent, 3)}"]
    return []


def refuse_a_folder_in_use(relatives: Sequence[Relative], listings: Sequence[Seen]) -> None:
    """Two live runs cannot share the same files in one folder, since each would take the other's for its own."""
    for each in relatives:
        if not (each.is_live and each.line.attempt):
            continue
        for key in each.line.attempt.host_by_folder:
            stamps = each.line.folders[key].stamps.values()
            theirs = {stamp for stamp in stamps if not stamp.startswith(("folder:", "link:"))}
            for seen in listings:
                if seen.folder_key == key or not theirs.isdisjoint(seen.stamps.values()):
                    shared = wording.some(each.line.patterns)
                    raise Refused(
                        f"run {each.run} is live, and shares {shared} in {seen.folder_key}\n"
                        "  Give this run its own files with --sync, --workdir or another path, or leave out --share."
                    )


def changes_since(line: Line, launch: Launch, parent: Relative | None, listings: Sequence[Seen]) -> Changes:
    """An edit counts if it was made in the working folder, or on a host that had the newest version."""
    changes = _synced_edits(line, launch, listings)
    edited = changes.written.keys() | changes.deleted
    has_checkpoint = any(each.entry["kind"] != "folder" for each in line.newest.values())
    is_suspect = bool(parent and parent.is_followed_by_a_failure)
    known = {stamp for state in line.folders.values() for stamp in state.stamps.values()}
    replaced = set(map(line.content, line.replaced))
    for seen in listings if not (parent and parent.is_live) else ():
        state = line.state_of(seen)
        entries = seen.entries
        if state and state.is_left_open:
            continue
        before = state.stamps if state else {}
        doubts = []
        for path, entry in entries.items():
            stamp, content = entry["stamp"], line.content(entry["stamp"])
            if path in edited or before.get(path) == stamp or line.is_newest(path, stamp):
                continue
            if entry["kind"] == "folder":
                if path not in line.newest:
                    changes.written.setdefault(path, Version.of(entry, launch.run, None, seen.host))
                continue
            is_explained = (entry["kind"] == "file" and stamp in known) or (not state and content in replaced)
            if is_explained or content == _content_sent(launch, path):
                continue
            first = changes.written.setdefault(path, Version.of(entry, launch.run, None, seen.host))
            was_behind = path in line.newest and not line.is_newest(path, before.get(path))
            if line.content(first.entry["stamp"]) != content:
                changes.doubts.append(f"{first.host} and {seen.host} have different versions of {path}")
            elif has_checkpoint and first.host == seen.host and (not state or was_behind or is_suspect):
                doubts.append(path)
        if doubts:
            changes.doubts.append(
                f"{seen.host} has a {wording.some(doubts, 3)} that no run from this folder wrote"
            )
        gone = [path for path in before.keys() - entries.keys() if line.is_newest(path, before[path])]
        gone = [path for path in gone if path not in edited and not _was_fetched(line, path)]
        if seen.listed.folder_id == launch.own_folder_id:
            changes.deleted.update(gone)
        lost = sorted(path for path in gone if line.newest[path].entry["kind"] != "folder")
        if lost and seen.listed.folder_id != launch.own_folder_id:
            changes.doubts.append(f"{seen.host} no longer has {wording.some(lost, 3)}")
    _add_what_was_sent(changes, line, launch, listings)
    return changes


def start_from(line: Line, run: str, versions: dict[str, Version]) -> None:
    """Makes a state that the user has made or chosen the newest set. The earlier sets stay with their own runs."""
    line.sets = []
    line.elders = []
    line.replaced = set()
    line.add_set(run, versions, [path for path, each in versions.items() if each.entry["kind"] != "folder"])


def as_on_the_hosts(line: Line, run: str, listings: Sequence[Seen]) -> dict[str, Version]:
    """All that the hosts have now. What changed last comes before the newest set, and then rank 0's host first."""
    changed: dict[str, Version] = {}
    unchanged: dict[str, Version] = {}
    deleted = set()
    for seen in listings:
        state = line.state_of(seen)
        entries = seen.entries
        before = state.stamps if state else {}
        deleted |= {path for path in before.keys() - entries.keys() if line.is_newest(path, before[path])}
        for path, entry in entries.items():
            version = Version.of(entry, run, None, seen.host)
            if line.is_newest(path, entry["stamp"]):
                unchanged.setdefault(path, version)
            elif before.get(path) != entry["stamp"]:
                changed.setdefault(path, version)
    return writes.apply(unchanged, changed, deleted)


def chosen_set(choice: str, relatives: Sequence[Relative]) -> tuple[Relative, WholeSet] | None:
    """The set that `RUN` or `RUN:NUMBER` names."""
    for each in reversed(relatives):
        if each.line.sets and (choice in (each.run, each.name)):
            return each, each.line.sets[-1]
    for each in reversed(relatives):
        for whole in each.line.sets:
            if whole.name == choice:
                return each, whole
    fitting = [
        each for each in relatives if each.line.sets and len(choice) >= 4 and each.run.startswith(choice)
    ]
    if len(fitting) == 1:
        return fitting[0], fitting[0].line.sets[-1]
    return None


def supersede(line: Line, relatives: Sequence[Relative]) -> None:
    """Notes that the user has chosen over all that these runs have saved so far, so that nobody is asked again."""
    for each in relatives:
        theirs = each.line.ancestors if each.is_live else each.ancestors
        for run, number in theirs.items():
            line.ancestors[run] = max(number, line.ancestors.get(run, 0))


def _descends(later: Relative, other: Relative) -> bool:
    return all(later.ancestors.get(run, 0) >= number for run, number in other.ancestors.items())


def narrowed(whole: WholeSet, patterns: list[str]) -> WholeSet:
    versions = {path: each for path, each in whole.versions.items() if covers(patterns, path)}
    return whole._replace(versions=versions, saved=[path for path in whole.saved if path in versions])


def _synced_edits(line: Line, launch: Launch, listings: Sequence[Seen]) -> Changes:
    """What the user has changed in the working folder since the last sync. A fetched file is no edit."""
    changes = Changes({}, set(), [])
    if launch.synced is None or line.synced is None:
        return changes
    for path, now in launch.synced.items():
        before = line.synced.get(path)
        is_edited = not now.is_fetched and (
            before is None or before.content != now.content or before.is_fetched
        )
        if is_edited and not line.is_newest(path, now.content):
            changes.written.update(_sent_version(line, launch, path, listings))
    for path, before in line.synced.items():
        if path not in launch.synced and not before.is_fetched and line.is_newest(path, before.content):
            changes.deleted.add(path)
    return changes


def _add_what_was_sent(changes: Changes, line: Line, launch: Launch, listings: Sequence[Seen]) -> None:
    """The first sync of a line brings files that the set lacks. Later, a job may have deleted those."""
    if line.synced is None:
        for path in (launch.synced or {}).keys() - changes.written.keys() - line.newest.keys():
            changes.written.update(_sent_version(line, launch, path, listings))


def _sent_version(line: Line, launch: Launch, path: str, listings: Sequence[Seen]) -> dict[str, Version]:
    for seen in listings:
        entry = seen.entries.get(path)
        if entry and line.content(entry["stamp"]) == _content_sent(launch, path):
            return {path: Version.of(entry, launch.run, None, seen.host)}
    return {}


def _content_sent(launch: Launch, path: str) -> str | None:
    if launch.synced and path in launch.synced:
        return launch.synced[path].content
    return None


def _was_fetched(line: Line, path: str) -> bool:
    return bool(line.synced and path in line.synced and line.synced[path].is_fetched)
