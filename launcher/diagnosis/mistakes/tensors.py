"""Members of a group that make different calls under one number: other operations, or other tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from launcher.diagnosis.evidence import Call, Snapshots
from launcher.probe.pytorch.entries import is_nccl


class Disagreement(NamedTuple):
    sides: list[dict[int, Call]]
    """The ranks that agree with each other, with their calls. The largest side comes first."""

    @property
    def calls(self) -> dict[int, Call]:
        return {rank: call for side in self.sides for rank, call in side.items()}

    @property
    def minority(self) -> list[int]:
        """Every rank, where no side is the largest."""
        has_majority = len(self.sides[0]) > len(self.sides[1])
        return sorted(rank for side in self.sides[has_majority:] for rank in side)

    @property
    def is_about_tensors(self) -> bool:
        return len({call.op for call in self.calls.values()}) == 1


def find_disagreement(snapshots: Snapshots, call_ids: Iterable[tuple[str, int]]) -> Disagreement | None:
    """The first among these groups and numbers.

    They must be those that some rank is stuck in or has died in: Gloo lets certain differences pass.
    """
    by_call_id: dict[tuple[str, int], dict[int, Call]] = {call_id: {} for call_id in call_ids}
    for rank, snapshot in sorted(snapshots.items()):
        for call in snapshot.calls:
            by_call_id.get((call.group, call.seq), {})[rank] = call
    for calls in by_call_id.values():
        sides: dict[object, dict[int, Call]] = defaultdict(dict)
        for rank, call in calls.items():
            sides[_signature(call)][rank] = call
        if len(sides) > 1:
            return Disagreement(sorted(sides.values(), key=len, reverse=True))
    return None


def _signature(call: Call) -> object:
    """What must be equal. Only the number of elements counts, not their arrangement."""
    # NCCL's barrier is an all-reduce.
    op = "all_reduce" if call.op == "barrier" and is_nccl(call.group) else call.op
    return op, call.dtype, None if call.shape is None else math.prod(call.shape)
