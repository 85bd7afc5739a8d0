"""What happened to a run, and when."""

from collections.abc import Iterable
from typing import NamedTuple

from launcher import protocol as p
from launcher import wording
from launcher.diagnosis import events as e


class Mark(NamedTuple):
    kind: str
    """restart, stall or finding."""
    began: float
    ended: float
    text: str


def marks_of(events: Iterable[e.Event]) -> list[Mark]:
    marks: list[Mark] = []
    stall: int | None = None
    attempt, latest = None, 0.0
    for event in events:
        what, now = event.what, event.happened
        if stall is not None and isinstance(what, e.Recovered | e.Stopping | e.Began):
            ended = latest if isinstance(what, e.Began) else now
            marks[stall], stall = marks[stall]._replace(ended=max(ended, marks[stall].ended)), None
        if isinstance(what, e.Began):
            if attempt not in (None, what.attempt):
                marks.append(Mark("restart", min(latest, now), now, f"restart {what.attempt}"))
            attempt = what.attempt
        elif isinstance(what, e.Stalled) and stall is None:
            stall, blamed = (
                len(marks),
                f", held up by {wording.ranks(what.culprits)}" if what.culprits else "",
            )
            marks.append(Mark("stall", max(0.0, now - what.seconds), now, _headline(what.text) + blamed))
        elif isinstance(what, e.Slow):
            marks.append(Mark("finding", now, now, f"rank {what.rank} is slow"))
        elif isinstance(what, e.PerformanceWarning):
            marks.append(Mark("finding", now, now, _headline(what.text)))
        elif isinstance(what, p.GpuTrouble):
            marks.append(Mark("finding", now, now, f"the GPU of {wording.ranks(what.ranks)} {what.text}"))
        if not isinstance(what, p.TornDown | e.Unchecked):
            latest = max(latest, now)
    if stall is not None:
        marks[stall] = marks[stall]._replace(ended=latest)
    return marks


def _headline(text: str) -> str:
    return wording.clip(text.partition("\n")[0], 200)
