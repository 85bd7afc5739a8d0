"""Timing Python's garbage collections, during which no sample can be taken."""

from __future__ import annotations

import gc
from itertools import accumulate, repeat
from time import monotonic_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class GarbageTimer:
    """Adds up the time that Python's garbage collections take."""

    def __init__(self) -> None:
        self._sums = {"start": (-1, 0), "stop": (-1, 0)}
        """For each end of a collection, the number of the latest, and the sum of the clock's readings at all."""
        self._seconds = 0.0

    def start(self) -> None:
        """Adds a callback that is made of built-ins alone.

        In one that was written in Python, a signal's handler could run, and the collector would swallow its
        KeyboardInterrupt or SystemExit. Here the collector calls `getattr(ends, "start", info)`, and that property
        takes one more item from an iterator, which reads the clock.
        """
        bind: Any = type(self.start)

        def reading(end: str) -> property:
            sums = enumerate(accumulate(iter(monotonic_ns, None)))
            return property(bind(next, map(self._sums.__setitem__, repeat(end), sums)))

        ends = type("LaunchProbe", (), {end: reading(end) for end in self._sums})()
        gc.callbacks.append(bind(getattr, ends))

    @property
    def seconds(self) -> float:
        """Of all collections so far."""
        (started, starts), (stopped, stops) = self._sums["start"], self._sums["stop"]
        if started == stopped:
            self._seconds = (stops - starts) / 1e9
        return self._seconds
