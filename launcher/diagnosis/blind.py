"""Saying once, as soon as it is known, where the diagnosis is blind."""

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Blind
from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.support import blind_spots

_PROBE_PATIENCE = 10.0


class BlindSpotWatch:
    """Finds the diagnosis's blind spots. `told` has those that earlier attempts have reported."""

    def __init__(self, state: AttemptState, told: set[BlindSpot]) -> None:
        self._state = state
        self._told = told
        self._probes_due = 0.0

    def tick(self, now: float) -> list[Blind]:
        found: dict[BlindSpot, list[int]] = {}
        for status in self._state.take_news():
            for spot in blind_spots(status):
                found.setdefault(spot, []).append(status.rank)
        settings = self._state.settings
        timeout = min(filter(None, (settings.stall_timeout, settings.progress_timeout)), default=None)
        if timeout and self._state.has_started and now >= self._probes_due:
            starts = [self._state.process_of(rank).started or now for rank in self._state.ranks]
            self._probes_due = max(starts) + max(_PROBE_PATIENCE, timeout)
            if now >= self._probes_due:
                self._probes_due = float("inf")
                ranks = self._state.running_ranks
                if unprobed := [rank for rank in ranks if not self._state.ranks[rank].is_heard]:
                    found[BlindSpot("no-probe")] = unprobed
        news = {spot: ranks for spot, ranks in found.items() if spot not in self._told}
        self._told.update(news)
        return [Blind(*spot, sorted(ranks)) for spot, ranks in news.items()]
