"""Whether what an attempt has written is a complete set. Without I/O, and without knowing any checkpoint's format."""

import enum
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from launcher import protocol as p
from launcher.transfer.host.entries import shape_of
from launcher.transfer.share.series import HostListing, OpenAttempt, SeriesRecord, Version
from launcher.transfer.share.writes import Writes


class Ending(enum.Enum):
    """The state in which an attempt has left the shared files."""

    COMPLETE = enum.auto()
    CUT_OFF = enum.auto()  # one save was under way, so the set before it is the newest
    IN_DOUBT = enum.auto()  # it is not complete, but going back might give up more than one save


def is_at_rest(attempt: OpenAttempt, activities: Mapping[str, p.Activity]) -> bool:
    """Whether the files have been closed and unchanged on every host for long enough, in a live attempt."""
    is_everywhere = activities.keys() == attempt.host_by_folder.keys()
    return is_everywhere and all(each.is_live and each.is_rested for each in activities.values())


def may_be_one_complete_file(
    series: SeriesRecord, attempt: OpenAttempt, activities: Mapping[str, p.Activity]
) -> bool:
    """Whether a listing could show that a single file is shared, which is complete as soon as it is closed."""
    if len(_contents(series.newest)) > 1 or _shares_a_disk(series, attempt, activities.keys()):
        return False
    return all(each.is_live and each.is_closed and not each.has_shrunk for each in activities.values())


def is_one_file(
    series: SeriesRecord, attempt: OpenAttempt, writes: Writes, activities: Collection[p.Activity]
) -> bool:
    """The first file to appear in a shared folder may be one shard of many, so it counts once it is saved again."""
    paths = _contents(writes.versions)
    return len(paths) == 1 and (
        _lone_file(series, attempt) == paths[0] or any(each.has_rewritten for each in activities)
    )


def judge_ending(
    series: SeriesRecord,
    attempt: OpenAttempt,
    listings: Sequence[HostListing],
    writes: Writes,
    was_watched: bool,
) -> Ending:
    """Judges the state that an attempt has left. `was_watched` says that its launcher saw it end."""
    accounts = [
        _account_of(listing, listings, attempt) for listing in listings if _has_changed(series, listing)
    ]
    known = [each for each in accounts if each]
    if len(known) < len(accounts):
        if was_watched:
            return Ending.CUT_OFF
        return Ending.IN_DOUBT
    activities = [activity for account in known for activity in account.values()]
    observed = {listing.folder_key for listing in listings}
    if _is_complete(series, attempt, observed, writes, activities):
        return Ending.COMPLETE
    if not was_watched and _shares_a_disk(series, attempt, observed):
        return Ending.IN_DOUBT
    is_broken = any(each.has_shrunk or not each.is_closed for each in activities)
    if is_broken and _lone_file(series, attempt) in _contents(writes.versions | series.newest):
        return Ending.CUT_OFF  # whatever came between has been overwritten
    unheard = [each.rests - attempt.rests.get(key, 0) for account in known for key, each in account.items()]
    has_missed_a_set = not was_watched and (min(unheard) > 0 or max(unheard) > 1)
    if has_missed_a_set or any(each.is_restless for each in activities):
        return Ending.IN_DOUBT
    return Ending.CUT_OFF


def _account_of(
    listing: HostListing, listings: Sequence[HostListing], attempt: OpenAttempt
) -> dict[str, p.Activity]:
    """The last activities that tell of this very listing. On a shared disk, a host that saved it knows best."""
    signature = listing.listed.signature
    keys = [each.folder_key for each in listings if each.listed.signature == signature]
    found = {
        key: each for key, each in attempt.endings.items() if key in keys and each.signature == signature
    }
    return {key: each for key, each in found.items() if each.is_saved and each.is_closed} or found


def _is_complete(
    series: SeriesRecord,
    attempt: OpenAttempt,
    observed: set[str],
    writes: Writes,
    activities: list[p.Activity],
) -> bool:
    if not all(each.is_closed for each in activities):
        return False
    has_failed = (
        any(each.has_failed for each in attempt.endings.values()) or observed != attempt.host_by_folder.keys()
    )
    has_finished = not (has_failed or attempt.was_stopped or any(each.was_killed for each in activities))
    if has_finished and all(each.is_saved for each in activities):
        return True
    if any(each.has_shrunk for each in activities):
        return False
    if _repeats_the_last_save(series, attempt, writes) and not any(each.has_rewritten for each in activities):
        return True
    if _shares_a_disk(series, attempt, observed) and not all(each.is_saved for each in activities):
        return False
    if is_one_file(series, attempt, writes, activities):
        return True
    was_killed = any(each.was_killed for each in attempt.endings.values())
    if (has_failed or was_killed) and _lacks_a_part(series, writes):
        return False
    if any(each.was_saving_at_stop for each in activities) and _is_part_of_the_last_save(series, writes):
        return False  # a handler may have left from the middle of it
    if attempt.was_stopped and not was_killed:  # as after Slurm's early signal, which comes before ours
        return True
    # A host that is gone may have had a part to write, unless an earlier save shows that it had none.
    may_rest = observed == attempt.host_by_folder.keys() or _is_last_save_without(series, attempt, observed)
    return all(each.is_saved or (each.is_rested and may_rest) for each in activities)


def _has_changed(series: SeriesRecord, listing: HostListing) -> bool:
    return series.folders[listing.folder_key].stamps != listing.stamps


def _shares_a_disk(series: SeriesRecord, attempt: OpenAttempt, observed: Collection[str]) -> bool:
    """Whether a host that cannot be asked may have been writing on the disk of one that can."""
    folders = {series.folders[key].folder_id for key in observed}
    return any(
        series.folders[key].folder_id in folders for key in attempt.host_by_folder if key not in observed
    )


def _lone_file(series: SeriesRecord, attempt: OpenAttempt) -> str | None:
    """The path that is shared, if it is named, or is all that a job on as many hosts has saved."""
    paths = _contents(series.newest)
    if len(series.patterns) == 1 and paths in ([], series.patterns):
        return series.patterns[0]
    if len(paths) == 1 and series.sets[-1].hosts == len(attempt.host_by_folder):
        return paths[0]
    return None


def _last_save(series: SeriesRecord) -> list[Version]:
    if not series.sets:
        return []
    return [series.newest[path] for path in series.sets[-1].saved]


def _repeats_the_last_save(series: SeriesRecord, attempt: OpenAttempt, writes: Writes) -> bool:
    """Whether these are the files of the last save again, but for the numbers in their names, and none is smaller."""
    has_each_host_written = len({writes.versions[path].host for path in writes.saved}) == len(
        attempt.host_by_folder
    )
    if not (series.sets and (series.sets[-1].hosts == len(attempt.host_by_folder) or has_each_host_written)):
        return False
    before = sorted((shape_of(each.entry["path"]), each.entry["size"]) for each in _last_save(series))
    now = sorted((shape_of(path), writes.versions[path].entry["size"]) for path in writes.saved)
    return len(now) == len(before) > 0 and all(
        shape == old_shape and size >= 0.99 * old_size
        for (shape, size), (old_shape, old_size) in zip(now, before, strict=True)
    )


def _lacks_a_part(series: SeriesRecord, writes: Writes) -> bool:
    """Whether this save is like the last one, but lacks a shard, or all that one host wrote then."""
    before = Counter(shape_of(each.entry["path"]) for each in _last_save(series))
    now = Counter(map(shape_of, writes.saved))
    writers = {writes.versions[path].host for path in writes.saved}
    is_host_missing = any(
        each.attempt is not None and each.host not in writers for each in _last_save(series)
    )
    is_shard_missing = any(now[shape] < before[shape] for shape in now)
    return is_shard_missing or (is_host_missing and not before.keys().isdisjoint(now))


def _is_part_of_the_last_save(series: SeriesRecord, writes: Writes) -> bool:
    return set(map(shape_of, writes.saved)) < {shape_of(each.entry["path"]) for each in _last_save(series)}


def _is_last_save_without(series: SeriesRecord, attempt: OpenAttempt, observed: set[str]) -> bool:
    """Whether a job has saved before, and only on the hosts that can still be asked."""
    present = {attempt.host_by_folder[key] for key in observed}
    saved = _last_save(series)
    return bool(saved) and all(each.attempt is not None and each.host in present for each in saved)


def _contents(versions: dict[str, Version]) -> list[str]:
    return [path for path, each in versions.items() if each.entry["kind"] != "folder"]
