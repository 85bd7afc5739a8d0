"""From every rank's pending operations to waits: who is in each, and who holds it up."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.diagnosis.evidence import UNHEARD, Operation, RankSnapshot, Snapshots
from launcher.probe.pytorch.entries import channel

# Some members can complete these while others have not even started.
_ROOTED = ("broadcast", "reduce", "gather", "scatter", "")


@dataclass(eq=False)
class Wait:
    """Ranks that have one and the same operation pending. All ranks here are the launcher's, not torch's."""

    operation: Operation
    members: Sequence[int]
    """The group's, or a transfer's possible peers; none where they are not known."""
    waiting: list[int] = field(default_factory=list)
    blocked: list[int] = field(default_factory=list)
    """Those of the waiting that stand still, and have not merely started it in the background."""
    missing: list[int] = field(default_factory=list)
    """Their CPU has not issued it."""
    behind: list[int] = field(default_factory=list)
    """Their CPU has issued it, but their device has not got as far as a peer's."""
    unseen: list[int] = field(default_factory=list)
    """Their position is not known."""
    not_started: list[int] = field(default_factory=list)
    """They have it pending, and timing shows that their device has not reached it."""
    seconds: float = 0.0
    order: dict[int, int] = field(default_factory=dict)
    """For each rank that has it pending, how many of its pending operations are older."""

    @property
    def awaited(self) -> list[int]:
        return self.missing + self.behind + self.unseen

    @property
    def needs_any_one(self) -> bool:
        return self.operation.kind == "transfer" and len(self.members) > 1


class World:
    """Translates torch's ranks, which a script may choose for itself, into the launcher's."""

    def __init__(self, snapshots: Snapshots, size: int) -> None:
        self.size = size
        self._workers = defaultdict(list)
        for rank, snapshot in snapshots.items():
            joins = (operation.joins_as for operation in snapshot.operations if operation.joins_as)
            if numbering := snapshot.torch or next(joins, None):
                self._workers[tuple(numbering)].append(rank)
        self.is_as_planned = all(ranks == [key[0]] and key[1] == size for key, ranks in self._workers.items())

    def members(self, operation: Operation, snapshot: RankSnapshot) -> Sequence[int]:
        """Returns the members of an operation's group, or none unless all are known for sure."""
        numbering = operation.joins_as or snapshot.torch
        size = numbering.size if numbering else self.size
        if operation.ranks is None and size == self.size:
            return range(size)
        ranks = range(size) if operation.ranks is None else operation.ranks
        if self.is_as_planned:
            return ranks if all(0 <= rank < size for rank in ranks) else ()
        workers = [self._workers.get((rank, size), []) for rank in ranks]
        if any(len(each) != 1 for each in workers):
            return ()
        return [each[0] for each in workers]


def find_waits(snapshots: Snapshots, world: World) -> list[Wait]:
    waits: dict[object, Wait] = {}
    for rank, snapshot in sorted(snapshots.items()):
        if snapshot.departure:
            continue
        for position, operation in enumerate(snapshot.operations):
            key = _identity(rank, operation)
            if key not in waits:
                waits[key] = Wait(operation, world.members(operation, snapshot))
            wait = waits[key]
            if rank in wait.order:
                continue
            wait.order[rank] = position
            wait.waiting.append(rank)
            if operation.started is False:
                wait.not_started.append(rank)
            wait.seconds = max(wait.seconds, snapshot.held_for)
            is_blocked = not snapshot.elsewhere if operation.is_on_device else snapshot.waiting
            if is_blocked:
                wait.blocked.append(rank)
            if wait.operation.guessed and not operation.guessed:
                wait.operation = operation
            if operation.doubtful:
                wait.operation = wait.operation._replace(doubtful=True)
    for wait in waits.values():
        _find_the_absent(wait, snapshots)
        if wait.operation.is_on_device and not wait.operation.guessed:
            _find_devices_behind(wait, snapshots)
        if wait.operation.guessed and wait.operation.kind == "collective" and wait.missing:
            # The CPU may have issued many more since, but the first that someone lacks is what holds it.
            lacking = min(snapshots[rank].issued(wait.operation.group) for rank in wait.missing) + 1
            if lacking != wait.operation.seq:
                wait.operation = wait.operation._replace(seq=lacking, op="")
    return [wait for wait in waits.values() if _is_real(wait, snapshots)]


def _identity(rank: int, operation: Operation) -> object:
    # A transfer is one rank's own, and so is whatever happens in a group whose members are not known.
    owner = rank if operation.kind == "transfer" or operation.ranks == () else None
    return operation.op, operation.group, operation.seq, operation.name, operation.ranks, owner


def _is_real(wait: Wait, snapshots: Snapshots) -> bool:
    if not wait.operation.guessed or (wait.missing and not wait.needs_any_one):
        return True
    return bool(wait.awaited) and any(snapshots[rank].waiting for rank in wait.waiting)


def _find_the_absent(wait: Wait, snapshots: Snapshots) -> None:
    for rank in wait.members:
        if rank in wait.order:
            continue
        snapshot = snapshots.get(rank, UNHEARD)
        if snapshot.reached is None:
            # Whether or not it has entered, a rank that is stopped or gone does nothing more.
            if snapshot.activity == "stopped" or snapshot.departure:
                wait.missing.append(rank)
            else:
                wait.unseen.append(rank)
        elif not _has_issued(wait, snapshot, snapshots):
            wait.missing.append(rank)


def _has_issued(wait: Wait, snapshot: RankSnapshot, snapshots: Snapshots) -> bool:
    operation = wait.operation
    if operation.kind == "transfer":
        return _has_posted_its_part(wait, snapshot, snapshots)
    if operation.kind == "horovod":  # a rank in hvd.join() stands in for itself in every operation
        return not {f"{operation.op} {operation.name or ''}", "join "}.isdisjoint(snapshot.submitted)
    if operation.kind == "call":
        return any((each.op, each.ranks) == (operation.op, operation.ranks) for each in snapshot.operations)
    return snapshot.issued(operation.group) >= operation.seq


def _has_posted_its_part(wait: Wait, peer: RankSnapshot, snapshots: Snapshots) -> bool:
    operation = wait.operation
    own = _torch_rank(snapshots[wait.waiting[0]])
    opposite = "recv" if operation.op == "send" else "send"
    posted = peer.issued(channel(operation.group, opposite, own))
    if operation.guessed and operation.op == "send":  # any of these may have taken it
        posted += peer.issued(channel(operation.group, "recv", None))
    return 0 < operation.seq <= posted or _counterpart(operation, own, peer) is not None


def _counterpart(transfer: Operation, own: int, peer: RankSnapshot) -> Operation | None:
    """The peer's pending transfer that meets this one."""
    for each in peer.operations:
        is_opposite = each.kind == "transfer" and each.group == transfer.group and each.op != transfer.op
        is_earlier = each.guessed and 0 < each.seq < transfer.seq  # delivered, and not yet waited for
        if is_opposite and not is_earlier and (each.ranks is None or own in each.ranks):
            return each
    return None


def _torch_rank(snapshot: RankSnapshot) -> int:
    return snapshot.torch.rank if snapshot.torch else snapshot.rank


def _find_devices_behind(wait: Wait, snapshots: Snapshots) -> None:
    """Moves the ranks whose device lags from `waiting` to `behind`."""
    operation = wait.operation
    absent = set(wait.awaited)
    peers = {rank: snapshots[rank] for rank in wait.members if rank not in wait.order and rank not in absent}
    if operation.kind == "transfer":
        for rank, peer in peers.items():
            theirs = _counterpart(operation, _torch_rank(snapshots[wait.waiting[0]]), peer)
            if operation.started and theirs and theirs.started is False:
                wait.behind.append(rank)
            elif operation.started is False and theirs is None:  # the peer's part is done
                wait.behind += wait.waiting
    else:
        completed = {rank: peer.completed_in(operation.group) for rank, peer in peers.items()}
        wait.behind += [
            rank for rank, seq in completed.items() if seq is not None and seq < operation.seq - 1
        ]
        is_overtaken = any(seq is not None and seq >= operation.seq for seq in completed.values())
        if wait.not_started and (is_overtaken or len(wait.not_started) < len(wait.waiting)):
            wait.behind += wait.not_started
        elif is_overtaken and not wait.awaited and (operation.op not in _ROOTED or len(wait.waiting) == 1):
            wait.behind += wait.waiting
    behind = set(wait.behind)
    wait.waiting = [rank for rank in wait.waiting if rank not in behind]
    wait.blocked = [rank for rank in wait.blocked if rank not in behind]
