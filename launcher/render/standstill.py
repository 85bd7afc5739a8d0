"""A job in which nothing advances, in words."""

from collections.abc import Iterable

from launcher import wording
from launcher.diagnosis.evidence import UNHEARD, Holder, RankSnapshot, Snapshots
from launcher.diagnosis.roster import Roster
from launcher.diagnosis.standstill import Standstill
from launcher.render import rows, stacks
from launcher.render.joining import child_join_advice

_MOST_HOLDERS = 3
_MOST_NOTES = 3
_DEVICE_ADVICE = (
    "The hang is a guess, and no rank is named: the launcher cannot see the devices' pending operations.",
    "Ranks that make different calls look like this, and so do a stuck GPU, a long kernel and a slow link.",
)
_LOCK_ADVICE = {
    "file_baton": "A build that is killed, as when a job is stopped, leaves its lock. If none is running, delete it.",
    "filelock": "Another process holds it, perhaps on another host. If none does, it is stale: delete it.",
}


def describe_situation(standstill: Standstill, roster: Roster) -> str:
    """Says what the ranks are doing. It follows "stalled for 30 s"."""
    snapshots = standstill.snapshots
    headline = "with no sign of work: no rank has advanced"
    if snapshots and all(each.holders or each.source == "ended" for each in snapshots.values()):
        headline = f"at the exit: the script has ended in {wording.ranks(snapshots)}"
    if standstill.device_waiters:
        return _describe_device_waits(standstill, roster)
    locations = stacks.locations(snapshots)
    groups = stacks.group_by({rank: doing(each, locations[rank]) for rank, each in snapshots.items()})
    shown = rows.at_most([rows.located("idle", ranks, what, snapshots, roster) for what, ranks in groups])
    lines = [headline, *rows.aligned(shown)]
    if standstill.child_join:
        lines += child_join_advice(standstill.child_join)
    else:
        lines += notes(snapshots, snapshots)
    return "\n  ".join(lines)


def _describe_device_waits(standstill: Standstill, roster: Roster) -> str:
    snapshots = standstill.snapshots
    waiters = set(standstill.device_waiters)
    who = "every rank" if len(waiters) == len(snapshots) else wording.ranks(waiters)
    headline = f"in a wait for the device, in {who}"
    locations = stacks.locations(snapshots)
    states = {}
    for rank, snapshot in snapshots.items():
        if rank in waiters:
            states[rank] = ("waiting", locations[rank])
        else:
            states[rank] = ("other", doing(snapshot, locations[rank]))
    shown = [
        rows.located(role, ranks, what, snapshots, roster) for (role, what), ranks in stacks.group_by(states)
    ]
    return "\n  ".join([headline, *rows.aligned(rows.at_most(shown)), *_DEVICE_ADVICE])


def describe_outlook(
    standstill: Standstill, stall_timeout: float | None, progress_timeout: float | None
) -> str:
    if standstill.device_waiters and stall_timeout is not None:
        return f"  --stall-timeout ends the job at {wording.duration(stall_timeout)}."
    if standstill.device_waiters and progress_timeout is None:
        return "  The job is left running; --stall-timeout would end it."
    if progress_timeout is None:
        return "  The job is left running; --progress-timeout would end it."
    return f"  --progress-timeout ends the job at {wording.duration(progress_timeout)}."


def doing(snapshot: RankSnapshot, where: str = "") -> str:
    """As `stacks.doing`, but after the script's end it says what holds the process."""
    if snapshot.departure or not snapshot.holders:
        return stacks.doing(snapshot, where)
    held = wording.some([_holder(each) for each in snapshot.holders], _MOST_HOLDERS)
    text = "its script has ended"
    if snapshot.exit and (frame := stacks.own_frame(snapshot.exit.stack)):
        text += f" in {stacks.short(frame)}"
    return f"{text}, and the process is held by {held}"


def notes(ranks: Iterable[int], snapshots: Snapshots) -> list[str]:
    """What to do about the locks, threads and exit handlers that hold these ranks."""
    seen = {rank: snapshots.get(rank, UNHEARD) for rank in ranks}
    locks = stacks.group_by({rank: each.lock for rank, each in seen.items() if each.lock})
    lines = [
        f"The lock file {lock.path} ({lock.library}) is awaited by {wording.ranks(waiting)}."
        for lock, waiting in locks[:_MOST_NOTES]
    ]
    lines += sorted({_LOCK_ADVICE[lock.library] for lock, _ in locks})
    kinds = {holder.kind for each in seen.values() if not each.departure for holder in each.holders}
    if "thread" in kinds:
        lines.append(
            "Python waits for every non-daemon thread. Stop it before the script ends, or give it daemon=True."
        )
    if "handler" in kinds:
        lines.append(
            "Python runs every atexit handler to its end. Add a timeout to the wait in this handler."
        )
    return lines


def _holder(holder: Holder) -> str:
    frame = stacks.own_frame(holder.stack)
    name = f'thread "{holder.name}"' if holder.kind == "thread" else f"exit handler {holder.name}"
    return f"{name} in {stacks.short(frame)}" if frame else name
