"""From every rank's snapshot to who waits for whom, and whether the wait can ever end."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

Snapshot = Mapping[str, Any]


@dataclass
class Wait:
    """Ranks that are in one and the same operation."""

    operation: Mapping[str, Any]
    waiting: list[int] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)
    seconds: float = 0.0
    blocked: bool = False
    """Some rank is known to stand still in it, and has not merely started it in the background."""


@dataclass(frozen=True)
class Stall:
    waits: list[Wait]
    """The longest first, then those that are linked to it."""
    culprits: list[int]
    kind: str
    """`missing`, `exited`, `mismatch`, `cycle`, or `stuck` when everyone has entered."""
    proven_for: float | None = None
    """For how long it has been certain that the job cannot go on."""

    @property
    def seconds(self) -> float:
        return max(wait.seconds for wait in self.waits)


def diagnose(snapshots: Mapping[int, Snapshot], world_size: int, threshold: float) -> Stall | None:
    """An exited rank's snapshot is its last, with `exited` set to the seconds since."""
    numbered_as_planned = all(
        _is_numbered_as_planned(rank, each, world_size) for rank, each in snapshots.items()
    )
    # Ranks that are working among themselves are caught in brief waits all the time.
    waits = [
        w for w in _waits(snapshots, world_size, numbered_as_planned) if w.seconds >= min(0.5, threshold / 2)
    ]
    overdue = [
        wait for wait in waits if wait.seconds >= threshold and not _is_early_join(wait, snapshots, threshold)
    ]
    if not overdue:
        return None
    chain, ends = _follow(overdue, waits)
    if numbered_as_planned and (proof := _mismatch(chain, waits) or _desertion(chain, snapshots)):
        return proof
    if ends:
        return Stall(chain, ends, "missing")
    circle = sorted({rank for wait in chain for rank in wait.missing})
    return Stall(chain, circle, "cycle" if circle else "stuck")


def _is_numbered_as_planned(rank: int, snapshot: Snapshot, world_size: int) -> bool:
    """A script may form groups with ranks of its own, and then theirs say nothing about ours."""
    sizes = [operation.get("size") for operation in snapshot.get("operations", ())]
    joined_as = snapshot.get("torch")
    return (not joined_as or list(joined_as) == [rank, world_size]) and set(sizes) <= {None, -1, world_size}


def _waits(snapshots: Mapping[int, Snapshot], world_size: int, numbered_as_planned: bool) -> list[Wait]:
    waits: dict[object, Wait] = {}
    for rank, snapshot in sorted(snapshots.items()):
        for operation in (
            () if "exited" in snapshot else _oldest_of_each_group(snapshot.get("operations", ()))
        ):
            wait = waits.setdefault(_identity(operation), Wait(operation))
            wait.waiting += [] if wait.waiting[-1:] == [rank] else [rank]
            wait.seconds = max(wait.seconds, snapshot["quiet"])
            wait.blocked |= snapshot["waiting"]
    idle = [rank for rank in range(world_size) if not snapshots.get(rank, {}).get("operations")]
    for wait in waits.values():
        present = set(wait.waiting)
        members = (wait.operation["ranks"] or range(world_size)) if numbered_as_planned else idle
        absent = [rank for rank in members if rank not in present and 0 <= rank < world_size]
        wait.missing = [rank for rank in absent if not _has_entered(wait.operation, snapshots.get(rank, {}))]
    return sorted(waits.values(), key=lambda wait: (not wait.blocked, -wait.seconds))


def _oldest_of_each_group(operations: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    oldest: dict[object, Mapping[str, Any]] = {}
    for operation in operations:
        oldest.setdefault(operation.get("group") or _identity(operation), operation)
    return list(oldest.values())


def _identity(operation: Mapping[str, Any]) -> object:
    members = None if "group" in operation else tuple(operation["ranks"] or ())
    return operation["op"], operation.get("group"), operation.get("seq"), operation.get("name"), members


def _has_entered(operation: Mapping[str, Any], snapshot: Snapshot) -> bool:
    if operation["kind"] == "collective":
        return bool((snapshot.get("reached") or {}).get(operation["group"], 0) >= operation["seq"])
    if operation["kind"] == "horovod":  # a rank in hvd.join() stands in for itself in every operation
        return not {f"{operation['op']} {operation['name'] or ''}", "join "}.isdisjoint(
            snapshot.get("submitted", ())
        )
    if operation["kind"] == "join":
        joined = snapshot.get("horovod" if operation["op"] == "hvd.init" else "torch")
        return bool(joined) and "exited" not in snapshot
    return False


def _is_early_join(wait: Wait, snapshots: Mapping[int, Snapshot], threshold: float) -> bool:
    """Waiting in hvd.join() while others still train is what it is for."""
    others_quiet = [snapshots.get(rank, {}).get("quiet", threshold) for rank in wait.missing]
    return wait.operation["op"] == "join" and any(quiet < threshold for quiet in others_quiet)


def _follow(overdue: list[Wait], waits: list[Wait]) -> tuple[list[Wait], list[int]]:
    """The overdue waits with those before and behind them, and the missing ranks that wait for nobody themselves."""
    blocked_in = defaultdict(list)
    for wait in waits:
        for rank in wait.waiting if wait.blocked else ():
            blocked_in[rank].append(wait)
    chain, seen, ends = list(overdue), set(map(id, overdue)), set()
    for wait in chain:
        for rank in wait.missing:
            further = [each for each in blocked_in.get(rank, ()) if id(each) not in seen]
            seen.update(map(id, further))
            chain += further
            if rank not in blocked_in:
                ends.add(rank)
    held_up = ends.union(*(wait.waiting for wait in chain))
    chain += [
        wait for wait in waits if id(wait) not in seen and wait.blocked and held_up.intersection(wait.missing)
    ]
    return chain, sorted(ends)


def _mismatch(chain: list[Wait], waits: list[Wait]) -> Stall | None:
    """Different operations under one sequence number. Sizes may differ in health, so they prove nothing."""
    at_number = defaultdict(list)
    for wait in waits:
        if (
            wait.operation["kind"] == "collective"
            and wait.blocked
            and "coalesced" not in wait.operation["op"]
        ):
            at_number[wait.operation["group"], wait.operation["seq"]].append(wait)
    for wait in chain:
        rivals = at_number.get((wait.operation.get("group"), wait.operation.get("seq")), [])
        if len(rivals) > 1:
            rivals = sorted(rivals, key=lambda each: -len(each.waiting))
            has_majority = len(rivals[0].waiting) > len(rivals[1].waiting)
            culprits = sorted(rank for each in rivals[has_majority:] for rank in each.waiting)
            return Stall(rivals, culprits, "mismatch", sorted(each.seconds for each in rivals)[-2])
    return None


def _desertion(chain: list[Wait], snapshots: Mapping[int, Snapshot]) -> Stall | None:
    for wait in chain:
        gone = [rank for rank in wait.missing if "exited" in snapshots.get(rank, {})]
        if len(gone) < len(wait.missing) and wait.operation["kind"] != "join":
            # While the living are awaited too, only a rank's last words show that it never did its part.
            known = wait.operation["kind"] == "collective"
            gone = [rank for rank in gone if known and snapshots[rank].get("reached") is not None]
        if gone and wait.blocked:
            held = min(wait.seconds, max(snapshots[rank]["exited"] for rank in gone))
            return Stall(chain, gone, "exited", held)
    return None
