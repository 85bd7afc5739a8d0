"""Each rank's step time and memory over a whole run, in a bounded number of points."""

from collections.abc import Callable, Mapping
from typing import Any

from launcher.common import debuglog
from launcher.diagnosis.evidence import RankStatus
from launcher.diagnosis.speed.split import median

Series = list[float | None]

MEASURES = ("step_seconds", "memory", "gpu_memory")
"""Memory is in MiB."""
_FIRST_INTERVAL = 2.0
_MOST_POINTS = 240
_FEWEST_POINTS = 30
_POINTS_OF_ALL_RANKS = 64_000


class History:
    """Point n covers the time from n to n + 1 intervals into the run. When it is full, the interval doubles."""

    def __init__(self) -> None:
        self.interval = _FIRST_INTERVAL
        self.series: dict[str, list[Series]] = {measure: [] for measure in MEASURES}
        """For each measure, each rank's points."""
        self.length = 0
        self._stepped: dict[int, tuple[int, float]] = {}

    def is_due(self, elapsed: float) -> bool:
        return elapsed >= (self.length + 1) * self.interval

    def add(self, elapsed: float, statuses: Mapping[int, RankStatus], status_interval: int = 1) -> None:
        """Fills the point that ends before this time. Those that were missed stay empty."""
        ranks = max(len(self.series["memory"]), max(statuses, default=-1) + 1)
        most = max(_FEWEST_POINTS, min(_MOST_POINTS, _POINTS_OF_ALL_RANKS // max(1, ranks)))
        while max(elapsed // self.interval, self.length) > most or self.interval < status_interval:
            self._halve()
        self.length = max(self.length, int(elapsed // self.interval), 1)
        for rows in self.series.values():
            rows += [[] for _ in range(ranks - len(rows))]
            for row in rows:
                row += [None] * (self.length - len(row))
        for rank, status in statuses.items():
            memories = [each and each >> 20 for each in (status.memory, status.gpu_memory)]
            for measure, value in zip(MEASURES, [self._step_seconds(rank, status), *memories], strict=True):
                row = self.series[measure][rank]
                row[-1] = value or row[-1]

    def forget_steps(self) -> None:
        """The next attempt counts from 0 again."""
        self._stepped = {}

    def overall(self, measure: str) -> Series:
        """The ranks' median step time, or their largest memory."""
        pick: Callable[[list[float]], float] = median if measure == "step_seconds" else max
        points = ([each for each in point if each] for point in zip(*self.series[measure], strict=True))
        return [pick(known) if known else None for known in points]

    def to_json(self) -> dict[str, Any]:
        return {"interval": self.interval, **self.series}

    @staticmethod
    def from_json(document: Mapping[str, Any] | None) -> "History":
        """An empty one, unless the document is whole."""
        history = History()
        try:
            assert document
            series = {
                key: [[each and float(each) for each in row] for row in document[key]] for key in MEASURES
            }
            (length,) = {len(row) for rows in series.values() for row in rows}
            (_,) = set(map(len, series.values()))
            history.interval = max(1.0, document["interval"])
            history.series = series
            history.length = length
        except (AssertionError, KeyError, TypeError, ValueError):
            debuglog.passed_over()
            return History()
        return history

    def _step_seconds(self, rank: int, status: RankStatus) -> float | None:
        if not (status.steps and status.stepped_for):
            return None
        before = self._stepped.get(rank)
        self._stepped[rank] = status.steps, status.stepped_for
        if before is None:
            return status.step_seconds and float(f"{status.step_seconds:.3g}")
        steps = status.steps - before[0]
        return float(f"{(status.stepped_for - before[1]) / steps:.3g}") if steps > 0 else None

    def _halve(self) -> None:
        self.interval = 2 * self.interval
        self.length = (self.length + 1) // 2
        for measure, rows in self.series.items():
            for row in rows:
                pairs = ([each for each in row[n : n + 2] if each] for n in range(0, len(row), 2))
                row[:] = [_merged(measure, known) if known else None for known in pairs]


def _merged(measure: str, values: list[float]) -> float:
    return float(f"{sum(values) / len(values):.3g}") if measure == "step_seconds" else max(values)
