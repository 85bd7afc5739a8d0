"""How ranks relate to workers.

A worker is a process that an agent has started. A rank is a process that takes part in the training: the worker
itself, or one of its descendants. Starts, signals, exits and output belong to workers. Statuses, stacks, errors and
blame belong to ranks. Whoever has one and needs the other asks the roster.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from launcher.planning.model import Device, Plan, Worker


class Placement(NamedTuple):
    """Where one rank runs: below which worker, and on which device of that worker's host."""

    worker: Worker
    local_rank: int
    device: Device


class Roster:
    """The ranks of one attempt, and where each runs."""

    def __init__(self, plan: Plan, world_size: int) -> None:
        self.plan = plan
        self.world_size = world_size
        self._placements: dict[int, Placement] = {}
        self._by_worker: dict[int, list[int]] = defaultdict(list)

    @staticmethod
    def of_plan(plan: Plan) -> "Roster":
        """The roster in which each worker is the rank that the plan gives it."""
        roster = Roster(plan, plan.world_size)
        for worker in plan.workers:
            roster.add(worker.rank, Placement(worker, worker.local_rank, worker.device))
        return roster

    def add(self, rank: int, placement: Placement) -> None:
        self._placements[rank] = placement
        self._by_worker[placement.worker.number].append(rank)

    @property
    def ranks(self) -> list[int]:
        return sorted(self._placements)

    def placement_of(self, rank: int) -> Placement:
        return self._placements[rank]

    def worker_of(self, rank: int) -> Worker:
        return self._placements[rank].worker

    def host_of(self, rank: int) -> int:
        """The index of the rank's host in the plan."""
        return self.worker_of(rank).host_index

    def host_label(self, rank: int) -> str:
        """What messages call the rank's host."""
        return self.plan.hosts[self.host_of(rank)].label

    def ranks_of(self, worker: int) -> Sequence[int]:
        """The ranks below the worker with this number."""
        return self._by_worker[worker]

    def ranks_on(self, host: int) -> list[int]:
        return [rank for worker in self.plan.workers_on(host) for rank in self.ranks_of(worker)]
