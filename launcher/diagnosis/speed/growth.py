"""Noticing that memory or a disk is being used up steadily."""

import bisect
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from launcher.diagnosis.evidence import RankStatus
from launcher.diagnosis.roster import Roster
from launcher.diagnosis.speed.findings import Filling
from launcher.diagnosis.speed.split import usual_line
from launcher.probe.phases import CHECKPOINT

_MOST_POINTS = 128
_SHORTEST = 30.0
_SHORTEST_IF_NOT_OURS = 300.0
_PARTS = 5
# A cache that fills looks like a leak until it is full. So growth is reported only if it will use up all that is free
# within this many times the time for which it has lasted.
_HORIZON = 20


class Rise(NamedTuple):
    """Steady growth: for how long it has lasted, and its rate in bytes a second."""

    seconds: float
    rate: float


class Trend:
    """The use of one resource over time. The number of points is bounded, and older ones lie further apart."""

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
        """Returns the longest steady growth that lasts until now and would soon use up what is free."""
        seconds = self._times[-1] - self._times[0]
        while seconds >= shortest and self._used[-1] - min(self._used) >= free / _HORIZON:
            rate = self._rate_over(seconds, free)
            if rate and free / rate <= _HORIZON * seconds:
                return Rise(seconds, rate)
            seconds /= 1.5
        return None

    def _rate_over(self, seconds: float, free: int) -> float:
        """Returns the rate of growth over the last `seconds`.

        It is 0 unless the lowest use has risen from each part of that time to the next, and will not level off in time.
        """
        began = self._times[-1] - seconds
        edges = [bisect.bisect_left(self._times, began + seconds * part / _PARTS) for part in range(_PARTS)]
        parts = [self._used[first:last] for first, last in itertools.pairwise([*edges, len(self._used)])]
        if not all(parts):
            return 0.0

        def rate(first: int, last: int) -> float:
            grown = min(parts[last]) - min(parts[first])
            return grown / (self._times[edges[last]] - self._times[edges[first]])

        overall = rate(0, 4)
        early = rate(0, 2)
        late = rate(2, 4)
        if overall <= 0 or min(rate(part, part + 1) for part in range(_PARTS - 1)) < 0.35 * overall:
            return 0.0
        if late < early:
            # If the rate goes on falling as it has, this is all that is still to come.
            to_come = late * late / (early - late) * seconds * 2 / _PARTS
            if to_come < free:
                return 0.0
        return overall


class GrowthWatch:
    """Finds memory and disks that fill steadily. Each resource is reported once, for the first host that shows it."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._trends: dict[tuple[int, str], Trend] = {}
        self._told: set[str] = set()

    def take_rank(self, now: float, status: RankStatus) -> list[Filling]:
        if status.memory and (status.steps or status.progress_count):
            self._trend(status.rank, "resident").add(now, status.memory)
        if not status.tensor_memory or "gpu-memory" in self._told:
            return []
        # torch's cache grows in a healthy job too, and is given back when it must be. So only tensors count.
        in_tensors, peak, size = status.tensor_memory
        trend = self._trend(status.rank, "tensors")
        trend.add(now, in_tensors)
        free = max(0, size - peak)
        rise = trend.steady_rise(free, _SHORTEST)
        if rise is None:
            return []
        self._told.add("gpu-memory")
        host = self._roster.host_of(status.rank)
        return [Filling("gpu-memory", "the GPU's memory", host, [status.rank], rise.rate, rise.seconds, free)]

    def take_host(
        self,
        now: float,
        host: int,
        supplies: Iterable[tuple[str, str, int, int]],
        statuses: Mapping[int, RankStatus],
    ) -> list[Filling]:
        own = [statuses[rank] for rank in self._roster.ranks_on(host) if rank in statuses]
        # Loading a model is growth too, so nothing counts before the training has begun.
        if not any(each.steps or each.spent for each in own):
            return []
        found = []
        for resource, name, free, total in supplies:
            kind = name if name.startswith("/") else resource
            trend = self._trend(host, name)
            trend.add(now, total - free)
            if kind in self._told:
                continue
            rise = trend.steady_rise(free, _SHORTEST)
            if rise is None:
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
