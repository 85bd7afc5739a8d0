"""Tracking the training thread's progress."""

from __future__ import annotations

_MOST_LOCATIONS = 256
_GAPS_KEPT = 16


class Advance:
    """Tracks when the training thread last made progress, and the usual time between two such moments."""

    def __init__(self, now: float) -> None:
        self.time = now
        """When it last made an operation or a step, or reached a line that it had not visited since then."""
        self._locations: set[object] = set()
        self._gaps: list[float] = []

    def note_progress(self, now: float, gap: float | None) -> None:
        """`gap` is the time since the progress before, if that was part of the training too."""
        self.time = now
        self._locations.clear()
        if gap is not None:
            self._gaps = [*self._gaps[1 - _GAPS_KEPT :], gap]

    def note_location(self, now: float, location: object) -> None:
        if location not in self._locations:
            self.time = now
            if len(self._locations) < _MOST_LOCATIONS:
                self._locations.add(location)

    @property
    def usual_gap(self) -> float:
        """The upper quartile of the recent gaps. One that has come only once is not usual."""
        longest_first = sorted(self._gaps, reverse=True)
        return longest_first[max(1, len(longest_first) // 4)] if len(longest_first) > 1 else 0.0
