"""What counts as proof that a job cannot go on. Only proof, or the user's own timeout, may end a job.

Proof is positive evidence: on a backend and a torch that are tested, with the group's members known, and with every
worker numbered as planned. Each kind rests on facts that no later event can undo, so it does not matter that ranks
are seen at slightly different moments. docs/diagnosis.md says the same to users.
"""

from collections.abc import Iterable, Sequence

from launcher.diagnosis.evidence import UNHEARD, Snapshots
from launcher.diagnosis.stall.waits import Wait, World, find_waits
from launcher.diagnosis.support import can_prove

UNWINDING_WAIT = 2.0
"""For how long a rank must have stood in `destroy_process_group`, which usually returns at once."""


def may_meet(rivals: Sequence[Wait]) -> bool:
    """NCCL's barrier is an all-reduce, and does meet one of its size."""
    ops = {each.operation.op for each in rivals}
    return rivals[0].operation.is_on_device and ops == {"barrier", "all_reduce"}


def of_mismatch(rivals: Sequence[Wait], snapshots: Snapshots, world: World) -> float | None:
    """For how long members of one group have been blocked in different collectives under one number."""
    witnesses = (rank for wait in rivals for rank in wait.waiting)
    if not _is_admissible(rivals[0], witnesses, snapshots, world):
        return None
    return sorted(wait.seconds for wait in rivals)[-2]


def deserters(wait: Wait, snapshots: Snapshots, world: World) -> list[int]:
    """The members that have exited without issuing a collective, or joining a world, that others are blocked in."""
    operation = wait.operation
    gone = [rank for rank in wait.missing if snapshots[rank].departure]
    if (
        not (gone and wait.blocked)
        or operation.guessed
        or not _is_admissible(wait, wait.waiting, snapshots, world)
    ):
        return []
    if operation.kind == "join":
        # Joining ends as soon as all have come, so it needs no last words if nobody else is awaited.
        return [rank for rank in gone if snapshots[rank].reached is not None or gone == wait.awaited]
    if operation.kind == "collective" and not (operation.unrecorded and operation.is_on_device):
        return [rank for rank in gone if operation.group in (snapshots[rank].reached or ())]
    return []


def unwinding_rank(snapshots: Snapshots, world_size: int) -> int | None:
    """A rank whose exception is held back by `destroy_process_group`, which waits for peers that wait for it.

    It will issue nothing more, so a collective or transfer that it has not issued can never complete. Nor can any
    operation of its groups once its device has failed.
    """
    stuck = {
        rank: each.handling
        for rank, each in sorted(snapshots.items())
        if each.unwinding and each.handling and each.idle_seconds >= UNWINDING_WAIT
    }
    world = World(snapshots, world_size)
    if not stuck:
        return None
    for wait in find_waits(snapshots, world):
        if wait.seconds < UNWINDING_WAIT or wait.needs_any_one or wait.operation.kind == "call":
            continue
        for rank, error in stuck.items():
            is_needed = rank in wait.missing or (error.is_from_device and rank in wait.members)
            if is_needed and _is_admissible(wait, [rank, *wait.waiting], snapshots, world):
                return rank
    return None


def _is_admissible(wait: Wait, witnesses: Iterable[int], snapshots: Snapshots, world: World) -> bool:
    if wait.operation.doubtful or not (world.is_as_planned and wait.members):
        return False
    if wait.operation.kind == "join":
        return True
    versions = {snapshots.get(rank, UNHEARD).torch_version for rank in witnesses}
    return all(can_prove(wait.operation.backend, version) for version in versions)
