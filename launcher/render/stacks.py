"""Ranks, their locations in the code and their stacks, in words."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

from launcher import wording
from launcher.diagnosis.evidence import RankSnapshot, Snapshots
from launcher.diagnosis.frames import Stack
from launcher.diagnosis.surroundings import Awaited, Surroundings
from launcher.planning.model import Plan
from launcher.render import frames, surroundings
from launcher.render.frames import own_frame as own_frame
from launcher.render.frames import short as short

T = TypeVar("T")

_HEDGES = {"earlier": "last seen in", "ended": "shutting down, last in"}
_MOST_STACKS = 6
_MOST_RIVALS = 16


def whereabouts(plan: Plan, rank: int, pid: int | None) -> str:
    worker = plan.workers[rank]
    gpu = (
        []
        if worker.gpu is None
        else [f"GPU {worker.gpu}" if isinstance(worker.gpu, int) else worker.gpu[:12]]
    )
    return ", ".join([plan.hosts[worker.host_index].label, *gpu, *([f"pid {pid}"] if pid else [])])


def location(snapshot: RankSnapshot) -> str:
    """`in f (x.py:3)`, or why that is not known. A dump may not say where, and then it is empty."""
    if frame := own_frame(snapshot.stack or ()):
        is_past = snapshot.source == "dump" and not snapshot.operations
        return f"{'last issued one in' if is_past else _HEDGES.get(snapshot.source, 'in')} {short(frame)}"
    if snapshot.exit and (frame := own_frame(snapshot.exit.stack)):
        return f"{'' if snapshot.departure else 'after sys.exit '}in {short(frame)}"
    reasons = {"unheard": "on a host that did not answer", "none": "where no probe can see", "dump": ""}
    has_ended = snapshot.stack is not None and snapshot.source != "earlier"
    return reasons.get(snapshot.source, "at the end of its script" if has_ended else "at an unknown line")


def locations(snapshots: Snapshots) -> dict[int, str]:
    """Each rank's `location`, with a library frame added where ranks share a location and differ below it."""
    distinct = _distinct_stacks(snapshots)
    rivals = distinct[:_MOST_RIVALS]
    inside = {
        stack: "".join(f", inside {short(f)}" for f in frames.telling(stack, rivals)[:1])
        for stack in distinct
    }
    return {rank: location(each) + inside.get(each.stack or (), "") for rank, each in snapshots.items()}


def doing(snapshot: RankSnapshot, where: str = "") -> str:
    """`asleep in f (x.py:3)`, and what it waits for there. `where` is its entry in `locations`, if that is wanted."""
    state = f"exited with code {snapshot.departure.code}" if snapshot.departure else snapshot.activity
    holds_gil = snapshot.source == "memory" and state != "stopped"
    if snapshot.surroundings.awaited:  # what counts is what that one is busy with
        state = ""
    text = " ".join(filter(None, [state, "with the GIL held" * holds_gil, where or location(snapshot)]))
    return ", ".join(filter(None, [text, surroundings.waiting_for(snapshot.surroundings)]))


def group_by(keys: Mapping[int, T]) -> list[tuple[T, list[int]]]:
    """The ranks that share each key, the smallest group first: the odd one out is what the reader looks for."""
    groups: dict[T, list[int]] = {}
    for rank in sorted(keys):
        groups.setdefault(keys[rank], []).append(rank)
    return sorted(groups.items(), key=lambda group: len(group[1]))


def folded_stacks(snapshots: Snapshots, first: Sequence[int] = (), brief: bool = True) -> list[str]:
    """Each distinct stack once, from the user's frame outwards, with those of the threads and children it awaits."""
    # Without a stack, what tells ranks apart is why it is missing.
    groups = group_by(
        {
            rank: (each.surroundings.native or each.stack or location(each), _without_pids(each.surroundings))
            for rank, each in snapshots.items()
            if each.stack or each.surroundings.awaited or not brief
        }
    )
    groups.sort(key=lambda group: set(group[1]).isdisjoint(first))
    shown = groups[:_MOST_STACKS] if brief else groups
    rivals = _distinct_stacks(snapshots)[:_MOST_RIVALS]
    lines = []
    for (stack, shared), ranks in shown:
        activities = "/".join(sorted({snapshots[rank].activity for rank in ranks} - {""}))
        lines.append(f"{wording.ranks(ranks)}{f' ({activities})' if activities and not brief else ''}:")
        lines += _indented([stack] if isinstance(stack, str) else _stack_lines(stack, brief, rivals))
        lines += _indented(
            _awaited_lines(snapshots[ranks[0]].surroundings if len(ranks) == 1 else shared, brief)
        )
    return lines + [f"and {len(groups) - len(shown)} more stacks"] * (len(shown) < len(groups))


def other_stacks(snapshots: Snapshots) -> list[str]:
    """The ranks' other threads and their children, each distinct stack once."""
    groups: dict[object, list[tuple[int, Awaited]]] = {}
    for rank, snapshot in sorted(snapshots.items()):
        for each in snapshot.surroundings.others:
            key = each.stack or each.name, each.is_thread, each.pid is None, each.blocked_on, each.unread
            groups.setdefault(key, []).append((rank, each))
    lines = []
    for group in groups.values():
        ranks, alike = [rank for rank, _ in group], [each for _, each in group]
        names = wording.some(list(dict.fromkeys(surroundings.one_line(each.name) for each in alike)), 3)
        pids = list(dict.fromkeys(str(each.pid) for each in alike if each.pid))
        which = f"{'in ' * alike[0].is_thread}pid{'s' * (len(pids) > 1)} {wording.some(pids)}" if pids else ""
        activities = "/".join(sorted({each.activity for each in alike} - {""}))
        about = "; ".join(filter(None, [which, activities]))
        body = _indented(_lines_of(alike[0], brief=False))
        lines += [f"{wording.ranks(ranks)}, {names}{f' ({about})' if about else ''}{':' * bool(body)}", *body]
    return lines


def _distinct_stacks(snapshots: Snapshots) -> list[Stack]:
    return list(dict.fromkeys(each.stack for each in snapshots.values() if each.stack))


def _without_pids(around: Surroundings) -> Surroundings:
    """What ranks have in common if they wait in the same way."""
    chain = [link._replace(pid=None) for link in around.chain]
    return Surroundings(chain[-1] if chain else None, tuple(chain[:-1]), around.blocked_on)


def _awaited_lines(around: Surroundings, brief: bool) -> list[str]:
    lines = [surroundings.blocked_on(around.blocked_on)] if around.blocked_on else []
    for link in around.chain:
        body = _indented(_lines_of(link, brief))
        state = f", which is {link.activity}" if link.activity else ""
        lines += [f"{surroundings.wait_for(link)}{state}{':' * bool(body)}", *body]
    return lines


def _lines_of(other: Awaited, brief: bool) -> list[str]:
    lines = _stack_lines(other.stack, brief) if other.stack else []
    lines += [f"its stack is not known, since {other.unread}"] * bool(other.unread)
    return lines + [surroundings.blocked_on(other.blocked_on)] * bool(other.blocked_on)


def _stack_lines(stack: Stack, brief: bool, rivals: Collection[Stack] = ()) -> list[str]:
    own = own_frame(stack)
    assert own
    below, above = frames.below(stack), stack[stack.index(own) + 1 :]
    callers = [frame for frame in above if frame.is_users or not (brief or "runpy" in frame.file)]
    if brief:
        chosen = {*below[:1], *(frames.telling(stack, rivals) or frames.in_framework(stack))}
        below = tuple(frame for frame in dict.fromkeys(below) if frame in chosen)
    lines = [frames.long(own), *(f"from {frames.long(frame)}" for frame in callers[: 4 if brief else None])]
    return lines + [f"inside {frames.long(frame)}" for frame in reversed(below)]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]
