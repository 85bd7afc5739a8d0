"""Adding up where the training thread's time goes, by phase and by line, over the whole run and lately."""

from __future__ import annotations

from .garbage import GarbageTimer
from .phases import GARBAGE, PHASES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.common.reports import Frame, Status

    Location = tuple[Frame, int]

_LONGEST_SAMPLE = 10.0  # any longer, and the process was suspended
_MARK_INTERVAL = 10.0
_MARKS_KEPT = 3
_LINES_REPORTED = 5
_MOST_LINES = 256


class TimeSplit:
    """Adds up the training thread's time by phase and by line, from the probe's samples."""

    def __init__(self) -> None:
        self._garbage = GarbageTimer()
        self._garbage.start()  # now, since later on it might be in the midst of a collection
        self._latest: float | None = None
        self._collected = 0.0
        self._seconds = [0.0] * len(PHASES)
        self._lines: dict[Location, float] = {}
        self._marks: list[tuple[float, list[float], dict[Location, float]]] = []
        """Earlier states of the two above. What was added since the oldest is recent."""

    def start_over(self, now: float) -> None:
        self._latest, self._collected = now, self._garbage.seconds
        self._seconds, self._lines = [0.0] * len(PHASES), {}
        self._marks = [(now, list(self._seconds), {})]

    def add(self, now: float, phase: int, at: Frame | None) -> None:
        """Counts the time since the last sample, which is long if a call has held the GIL, for this phase."""
        if self._latest is None:
            return self.start_over(now)
        elapsed, self._latest = now - self._latest, now
        collected, self._collected = self._garbage.seconds - self._collected, self._garbage.seconds
        self._seconds[GARBAGE] += collected
        seconds = min(max(0.0, elapsed - collected), _LONGEST_SAMPLE)
        self._seconds[phase] += seconds
        for kind, spent in ((phase, seconds), (GARBAGE, collected)):
            if at and spent:
                self._lines[at, kind] = self._lines.get((at, kind), 0.0) + spent
        if now >= self._marks[-1][0] + _MARK_INTERVAL:
            if len(self._lines) > _MOST_LINES:
                self._lines = {
                    location: self._lines[location] for location in self._longest(_MOST_LINES // 4)
                }
            self._marks = [*self._marks[1 - _MARKS_KEPT :], (now, list(self._seconds), dict(self._lines))]

    def add_to(self, status: Status) -> None:
        if not self._marks:
            return
        _, before, _ = self._marks[0]
        status["spent"] = [round(each, 3) for each in self._seconds]
        status["spent_lately"] = [round(each - earlier, 3) for each, earlier in zip(self._seconds, before)]
        status["places"] = [
            (
                at[0].rpartition("/")[2],
                at[1],
                at[2],
                phase,
                round(self._lines[at, phase], 2),
                round(lately, 2),
            )
            for (at, phase), lately in self._longest(_LINES_REPORTED).items()
        ]

    def _longest(self, count: int) -> dict[Location, float]:
        """So many with the most time in all, and so many with the most lately, each with the latter."""
        before = self._marks[0][2]
        lately = {
            location: max(0.0, seconds - before.get(location, 0.0))
            for location, seconds in self._lines.items()
        }
        tops = [sorted(table, key=table.__getitem__)[-count:] for table in (self._lines, lately)]
        return {location: lately[location] for top in tops for location in top}
