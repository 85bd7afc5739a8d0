"""A job in which no rank advances, though none is seen to wait for another."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.evidence import RankSnapshot, RankStatus, Snapshots
from launcher.diagnosis.mistakes.children import ChildJoin, find_child_join

GAPS = 10
_HEARD_WITHIN = 3.0
_WAITS_INSIDE_CUDA = ("empty_cache", "synchronize", "query")


class Standstill(NamedTuple):
    """A time in which no rank has advanced, and what each was doing."""

    seconds: float
    snapshots: Snapshots
    """Those of the ranks that are still running."""
    culprits: list[int]
    child_join: ChildJoin | None = None
    device_waiters: Sequence[int] = ()
    """Those that stand in a wait for their device. It is not known whether a peer holds that up."""


def idle_for(state: AttemptState, now: float) -> float:
    """For how long every running rank is known to have shown no sign of work. A rank's exit is an advance."""
    # What goes on between a watched command's jobs, or before one of its ranks appears, cannot be seen.
    if not (state.has_started and state.sees_every_rank):
        return 0.0
    seconds = math.inf
    for rank in state.ranks:
        if not state.process_of(rank).is_running:
            continue
        heard, idle = state.idle.get(state.roster.host_of(rank), (now, {}))
        if now - heard >= _HEARD_WITHIN or not idle.get(rank):
            return 0.0
        seconds = min(seconds, idle[rank])
    if seconds == math.inf:  # no rank is running
        return 0.0
    return min(seconds, now - state.last_exit)


def device_stall(waits: Iterable[float], idle_seconds: Iterable[float]) -> float:
    """For how long some rank has waited for its device while no rank has issued an operation or taken a step."""
    return min(max(waits, default=0.0), min(idle_seconds, default=0.0))


def device_wait_of(snapshot: RankSnapshot) -> float:
    """A thread that waits inside CUDA with the GIL silences its probe, but its stack can still be read."""
    if snapshot.source == "memory" and snapshot.stack and snapshot.activity != "stopped":
        innermost = snapshot.stack[0]
        if "/torch/cuda/" in innermost.file and innermost.function in _WAITS_INSIDE_CUDA:
            return snapshot.held_for
    return snapshot.device_wait


def usual_gap(state: AttemptState) -> float:
    """The time of a step, or in a job without steps, that between its operations."""
    return max(map(_usual_gap_of, state.statuses.values()), default=0.0)


def _usual_gap_of(status: RankStatus) -> float:
    if status.step_seconds:
        return status.step_seconds
    return 0.0 if (status.steps or 0) > 2 else status.usual_gap


def find_standstill(seconds: float, snapshots: Snapshots, running: Sequence[int]) -> Standstill:
    """Ranks that stand at different locations may be waiting for each other, so only some of those are named."""
    seen = {rank: snapshots[rank] for rank in running if rank in snapshots}
    ended = [rank for rank, each in seen.items() if each.holders or each.source == "ended"]
    stuck = [rank for rank, each in seen.items() if rank not in ended]
    unlocked = [rank for rank in stuck if not seen[rank].lock] or stuck
    is_one_location = len({(at := seen[rank].at) and at.spot for rank in unlocked}) == 1
    child = next(filter(None, (find_child_join(rank, each) for rank, each in seen.items())), None)
    if waiters := [rank for rank in stuck if device_wait_of(seen[rank]) >= seconds / 2]:
        return Standstill(seconds, seen, [], child, waiters)
    if not stuck:
        return Standstill(seconds, seen, ended, child)
    return Standstill(seconds, seen, unlocked if is_one_location else [], child)
