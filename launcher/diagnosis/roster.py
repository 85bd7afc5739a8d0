"""How ranks relate to workers.

A worker is a process that an agent has started. A rank is a process that takes part in the training: the worker
itself, or one of its descendants. Starts, signals, exits and output belong to workers. Statuses, stacks, errors and
blame belong to ranks. Whoever has one and needs the other asks the roster.
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from launcher.planning.model import Device, Plan, Worker

NOT_SEEN = "an unknown host"


class Placement(NamedTuple):
    """Where one rank runs: below which worker, and on which device of that worker's host."""

    worker: Worker
    local_rank: int
    device: Device
    is_known: bool = True
    """False for a rank that its peers expect, and that has not been seen. Its worker then means nothing."""
    alias: tuple[int, int] | None = None
    """Where several jobs run at once: which of them it belongs to, from 1, and its rank there."""


class Roster:
    """The ranks of one attempt, and where each runs."""

    def __init__(self, plan: Plan, world_size: int, is_planned: bool = True) -> None:
        self.plan = plan
        self.world_size = world_size
        self.is_planned = is_planned
        """False if the ranks are started by another launcher."""
        self._placements: dict[int, Placement] = {}
        self._by_worker: dict[int, list[int]] = defaultdict(list)
        self._unknown = Placement(plan.workers[0], 0, Device(), is_known=False)

    @staticmethod
    def of_plan(plan: Plan) -> "Roster":
        """The roster in which each worker is the rank that the plan gives it."""
        roster = Roster(plan, plan.world_size)
        for worker in plan.workers:
            roster.add(worker.rank, Placement(worker, worker.local_rank, worker.device))
        return roster

    def add(self, rank: int, placement: Placement) -> None:
        earlier = self._placements.get(rank)
        if earlier and rank in self._by_worker[earlier.worker.number]:
            self._by_worker[earlier.worker.number].remove(rank)
        self._placements[rank] = placement
        bisect.insort(self._by_worker[placement.worker.number], rank)

    def start_over(self, world_size: int) -> None:
        """For another job. Higher ranks keep their placements, since findings about the last job may name them."""
        self.world_size = world_size
        self._by_worker.clear()
        self._placements = {rank: each for rank, each in self._placements.items() if rank >= world_size}

    @property
    def ranks(self) -> list[int]:
        return list(range(self.world_size))

    def placement_of(self, rank: int) -> Placement:
        return self._placements.get(rank) or self._unknown

    def worker_of(self, rank: int) -> Worker:
        return self.placement_of(rank).worker

    def host_of(self, rank: int) -> int:
        """The index of the rank's host in the plan."""
        return self.worker_of(rank).host_index

    def host_label(self, rank: int) -> str:
        """What messages call the rank's host."""
        if not self.placement_of(rank).is_known:
            return NOT_SEEN
        return self.plan.hosts[self.host_of(rank)].label

    def host_name(self, rank: int) -> str:
        return self.worker_of(rank).host if self.placement_of(rank).is_known else NOT_SEEN

    def ranks_of(self, worker: int) -> Sequence[int]:
        """The ranks below the worker with this number."""
        return self._by_worker[worker]

    def ranks_on(self, host: int) -> list[int]:
        return [rank for worker in self.plan.workers_on(host) for rank in self.ranks_of(worker)]
