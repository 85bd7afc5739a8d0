"""Ranks, their places in the code and their stacks, in words."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from launcher import wording
from launcher.planning.model import Plan

Frame = Sequence[Any]
"""File, line, function, and whether it is the user's own code."""

_LIBRARY_PREFIX = re.compile(r".*/(?:(?:site|dist)-packages|lib/python[\d.]+)/")
_HEDGES = {"earlier": "last seen in", "ended": "shutting down, last in"}


def whereabouts(plan: Plan, rank: int, pid: int | None) -> str:
    worker = plan.workers[rank]
    gpu = (
        []
        if worker.gpu is None
        else [f"GPU {worker.gpu}" if isinstance(worker.gpu, int) else worker.gpu[:12]]
    )
    return ", ".join([plan.hosts[worker.host_index].label, *gpu, *([f"pid {pid}"] if pid else [])])


def own_frame(stack: Sequence[Frame]) -> Frame | None:
    """The user's innermost; for code that is all installed, the innermost outside torch and the standard library."""
    installed = (
        f for f in stack if "-packages/" in f[0] and not re.search("-packages/(torch|horovod)/", f[0])
    )
    return next((frame for frame in stack if frame[3]), None) or next(installed, stack[0] if stack else None)


def short(frame: Frame) -> str:
    return f"{frame[2]} ({os.path.basename(frame[0])}:{frame[1]})"


def place(snapshot: Mapping[str, Any]) -> str:
    """`in f (x.py:3)`, or why that is not known."""
    frame = own_frame((snapshot.get("exit") or {}).get("stack") or ()) if not snapshot.get("stack") else None
    if frame:
        return f"after sys.exit in {short(frame)}"
    frame = own_frame(snapshot.get("stack") or ())
    if frame:
        return f"{_HEDGES.get(snapshot.get('source', ''), 'in')} {short(frame)}"
    if snapshot.keys() <= {"rank"}:
        return "on a host that did not answer"
    if snapshot.get("source") == "none":
        return "where no probe can see"
    return (
        "at the end of its script"
        if "stack" in snapshot and snapshot.get("source") != "earlier"
        else "at an unknown line"
    )


def group_by(ranks: Iterable[int], keys: Mapping[int, Any]) -> list[tuple[Any, list[int]]]:
    """The smallest group first: the odd one out is what the reader looks for."""
    groups: dict[Any, list[int]] = {}
    for rank in sorted(ranks):
        groups.setdefault(keys[rank], []).append(rank)
    return sorted(groups.items(), key=lambda group: len(group[1]))


def folded_stacks(
    snapshots: Mapping[int, Mapping[str, Any]], first: Sequence[int] = (), brief: bool = True
) -> list[str]:
    """Each distinct stack once, from the user's frame outwards."""
    stacks = {rank: tuple(map(tuple, each.get("stack") or ())) for rank, each in snapshots.items()}
    # Without a stack, what tells ranks apart is why it is missing.
    keys = {rank: stack or place(snapshots[rank]) for rank, stack in stacks.items() if stack or not brief}
    groups = group_by(keys, keys)
    groups.sort(key=lambda group: set(group[1]).isdisjoint(first))
    lines = []
    for key, ranks in groups[:6] if brief else groups:
        doing = "/".join(sorted({snapshots[rank].get("activity") or "" for rank in ranks} - {""}))
        lines.append(f"{wording.ranks(ranks)}{f' ({doing})' if doing and not brief else ''}:")
        lines += [f"  {line}" for line in _stack_lines(stacks[ranks[0]], brief) or [key]]
    return lines + ([f"and {len(groups) - 6} more stacks"] if brief and len(groups) > 6 else [])


def _stack_lines(stack: Sequence[Frame], brief: bool) -> list[str]:
    own = own_frame(stack)
    if own is None:
        return []
    below, above = stack[: stack.index(own)], stack[stack.index(own) + 1 :]
    callers = [frame for frame in above if frame[3] or not (brief or "runpy" in frame[0])]
    lines = [_long(own), *(f"from {_long(frame)}" for frame in callers[: 4 if brief else None])]
    return lines + [f"inside {_long(frame)}" for frame in (below[:1] if brief else reversed(below))]


def _long(frame: Frame) -> str:
    return f"{frame[2]} ({_LIBRARY_PREFIX.sub('', frame[0])}:{frame[1]})"
