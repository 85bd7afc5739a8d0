"""Noticing that memory or a disk is being used up steadily."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from launcher.diagnosis.evidence import RankStatus
from launcher.diagnosis.speed.findings import Filling
from launcher.diagnosis.speed.split import usual_line
from launcher.planning.model import Plan
from launcher.probe.phases import CHECKPOINT

_MOST_POINTS = 128
_SHORTEST, _SHORTEST_IF_NOT_OURS = 30.0, 300.0
_PARTS = 5
# A cache that fills looks like a leak until it is full. So the end must be near, beside the time that it has grown.
_HORIZON = 20


class Rise(NamedTuple):
    seconds: float
    rate: float


class Trend:
    """The use of one thing over time, in a bounded number of points, of which the older ones lie further apart."""

    def __init__(self) -> None:
        self._times: list[float] = []
        self._used: list[int] = []

    def add(self, now: float, used: int) -> None:
        self._times.append(now)
        self._used.append(used)
        if len(self._times) > _MOST_POINTS:
            times = self._times
            closest = min(
                range(1, len(times) - 1), key=lambda n: (times[n + 1] - times[n - 1]) / (now - times[n] + 1)
            )
            del self._times[closest], self._used[closest]

    def growth_in(self, seconds: float) -> int:
        return self._used[-1] - self._used[bisect.bisect_left(self._times, self._times[-1] - seconds)]

    def steady_rise(self, free: int, shortest: float) -> Rise | None:
        """The longest that lasts until now, and would use up what is free before long."""
        seconds = self._times[-1] - self._times[0]
        while seconds >= shortest and self._used[-1] - min(self._used) >= free / _HORIZON:
            if (rate := self._rate_over(seconds, free)) and free / rate <= _HORIZON * seconds:
                return Rise(seconds, rate)
            seconds /= 1.5
        return None

    def _rate_over(self, seconds: float, free: int) -> float:
        """0 unless the least use has risen from each part of that time to the next, and will not level off in time."""
        began = self._times[-1] - seconds
        edges = [bisect.bisect_left(self._times, began + seconds * part / _PARTS) for part in range(_PARTS)]
        parts = [self._used[first:last] for first, last in itertools.pairwise([*edges, len(self._used)])]
        if not all(parts):
            return 0.0

        def rate(first: int, last: int) -> float:
            return (min(parts[last]) - min(parts[first])) / (
                self._times[edges[last]] - self._times[edges[first]]
            )

        overall, early, late = rate(0, 4), rate(0, 2), rate(2, 4)
        if overall <= 0 or min(rate(part, part + 1) for part in range(_PARTS - 1)) < 0.35 * overall:
            return 0.0
        # If the rate goes on falling as it has, this is all that is still to come.
        to_come = late * late / (early - late) * seconds * 2 / _PARTS if late < early else math.inf
        return overall if to_come >= free else 0.0


class GrowthWatch:
    """Tells of each resource once, whichever host shows it first."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._trends: dict[tuple[int, str], Trend] = {}
        self._told: set[str] = set()

    def take_rank(self, now: float, status: RankStatus) -> list[Filling]:
        if status.memory and (status.steps or status.progress_count):
            self._trend(status.rank, "resident").add(now, status.memory)
        if not status.tensor_memory or "gpu-memory" in self._told:
            return []
        # torch's cache grows in a healthy job too, and is given back when it must be. So only tensors count.
        in_tensors, peak, size = status.tensor_memory
        (trend := self._trend(status.rank, "tensors")).add(now, in_tensors)
        if not (rise := trend.steady_rise(free := max(0, size - peak), _SHORTEST)):
            return []
        self._told.add("gpu-memory")
        host = self._plan.workers[status.rank].host_index
        return [Filling("gpu-memory", "the GPU's memory", host, [status.rank], rise.rate, rise.seconds, free)]

    def take_host(
        self,
        now: float,
        host: int,
        supplies: Iterable[tuple[str, str, int, int]],
        statuses: Mapping[int, RankStatus],
    ) -> list[Filling]:
        own = [statuses[rank] for rank in self._plan.ranks_on(host) if rank in statuses]
        found = []
        # Loading a model is growth too, so nothing counts before the training has begun.
        for resource, name, free, total in supplies if any(each.steps or each.spent for each in own) else ():
            kind = name if name.startswith("/") else resource
            (trend := self._trend(host, name)).add(now, total - free)
            if kind in self._told or not (rise := trend.steady_rise(free, _SHORTEST)):
                continue
            ranks = self._growing(own, rise) if kind == "memory" else []
            if kind == "memory" and not ranks and rise.seconds < _SHORTEST_IF_NOT_OURS:
                continue
            if not any(each.steps for each in own) and rise.seconds < _SHORTEST_IF_NOT_OURS:
                continue  # without steps, nothing shows that the loading is over
            self._told.add(kind)
            line = usual_line(own, CHECKPOINT) if resource == "disk" else None
            found.append(Filling(resource, name, host, ranks, rise.rate, rise.seconds, free, line))
        return found

    def _growing(self, own: list[RankStatus], rise: Rise) -> list[int]:
        """The ranks whose own memory has grown most, if that explains most of the rise."""
        trends = {each.rank: self._trends.get((each.rank, "resident")) for each in own}
        grown = {rank: trend.growth_in(rise.seconds) for rank, trend in trends.items() if trend}
        if sum(grown.values()) < rise.rate * rise.seconds / 2:
            return []
        return [rank for rank, size in grown.items() if size >= max(grown.values()) / 4]

    def _trend(self, owner: int, name: str) -> Trend:
        return self._trends.setdefault((owner, name), Trend())
