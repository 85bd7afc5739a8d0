"""Calls of `init_process_group` that cannot meet, since the script has overruled the plan."""

import re
from collections import Counter
from typing import Literal, NamedTuple

from launcher.diagnosis.evidence import Join, RankSnapshot, Snapshots
from launcher.diagnosis.frames import Stack
from launcher.diagnosis.roster import Roster

_THIS_HOST = re.compile(r"localhost(\.localdomain)?|127(\.\d+){3}|0\.0\.0\.0|::1?", re.IGNORECASE)


class Misjoin(NamedTuple):
    """Calls of `init_process_group` that can never complete. `what` is the value that the script got wrong."""

    what: Literal["rank", "size", "port", "loopback", "address"]
    culprits: list[int]
    calls: dict[int, Join]
    """By rank. The address is empty where the store is not torch's usual one."""


def find_misjoin(snapshots: Snapshots, roster: Roster) -> Misjoin | None:
    """A script may well choose its own ports, ranks and sizes. Only choices that rule out meeting count."""
    every_call = {rank: _call_of(each) for rank, each in sorted(snapshots.items())}
    calls = {rank: call for rank, call in every_call.items() if call}
    stuck = {rank: call for rank, call in calls.items() if is_joining(snapshots[rank])}
    world = roster.world_size

    def found(
        what: Literal["rank", "size", "port", "loopback", "address"], ranks: list[int]
    ) -> Misjoin | None:
        return Misjoin(what, ranks, calls) if ranks else None

    # Under NCCL, ranks that are taken twice get past the call, and hang in their first collective.
    whole = {rank: call for rank, call in calls.items() if call.size == world}
    taken = Counter((call.rank, call.port) for call in whole.values())
    twice = [rank for rank, call in whole.items() if call.rank != rank and taken[call.rank, call.port] > 1]
    if twice or not stuck:
        return found("rank", twice)
    if outside := [rank for rank, call in stuck.items() if not 0 <= call.rank < call.size]:
        return found("size" if stuck[outside[0]].size != world else "rank", outside)
    larger = [rank for rank, call in calls.items() if call.size > world]
    if larger and len(calls) == world:
        return found("size", larger)
    # A rank that is not stuck there may still be in an earlier world, with another port or size.
    if len({call.port for rank, call in stuck.items() if rank in whole}) > 1:
        return found("port", [rank for rank, call in stuck.items() if call.port != call.planned_port])
    if len(stuck) < world:  # then being late explains it as well as anything that follows
        return None
    if 0 < len(whole) < world:
        return found("size", [rank for rank in stuck if rank not in whole])
    server = roster.host_of(next((rank for rank, call in whole.items() if call.rank == 0), 0))
    moved = [rank for rank, call in whole.items() if call.address not in ("", call.planned_address)]
    local = [rank for rank in moved if _THIS_HOST.fullmatch(stuck[rank].address)]
    misled = [rank for rank in local if roster.host_of(rank) != server]
    return found("loopback", misled) or found("address", [rank for rank in moved if rank not in local])


def is_joining(snapshot: RankSnapshot) -> bool:
    """Returns whether a rank is in `init_process_group`, or has failed there."""
    if any(each.kind == "join" for each in snapshot.operations):
        return True
    failed = snapshot.raised or (snapshot.exit and snapshot.exit.during)
    return bool(failed and is_in_init(failed.stack))


def is_in_init(stack: Stack) -> bool:
    return any(frame.function == "init_process_group" and not frame.is_users for frame in stack)


def _call_of(snapshot: RankSnapshot) -> Join | None:
    pending = (each.joins_as for each in snapshot.operations if each.joins_as and each.group != "horovod")
    numbering = next(pending, None) or snapshot.torch
    if snapshot.join:
        return snapshot.join
    if numbering and numbering.size > 0:
        return Join("", 0, *numbering)
    return None
