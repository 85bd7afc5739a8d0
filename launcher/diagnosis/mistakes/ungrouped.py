"""Several workers that train without any group. Each then has a model of its own, and the job seems to succeed."""

from collections import Counter

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Ungrouped

_INTERVAL = 2.0
_PATIENCE = 20.0
"""A script may take a few steps before it joins, as to find a learning rate or a batch size."""


class UngroupedWatch:
    """Finds workers that train without a group. It reports once, and only in a run's first attempt."""

    def __init__(self, state: AttemptState) -> None:
        self._state = state
        self._due = 0.0
        self._first_seen: tuple[float, int] | None = None
        self._is_done = state.settings.attempt > 0

    def tick(self, now: float) -> list[Ungrouped]:
        if self._is_done or now < self._due:
            return []
        self._due = now + _INTERVAL
        figures = [facts.figures for facts in self._state.ranks.values()]
        self._is_done = all(status.progress_count for status in figures)
        if (found := self._find()) is None:
            return []
        steps = sum(status.steps or 0 for status in figures)
        if self._first_seen is None:
            self._first_seen = (now, steps)
        began, steps_then = self._first_seen
        goes_on = now >= began + _PATIENCE and (steps > steps_then or found.framework == "spawn")
        return self.close() if goes_on else []

    def close(self) -> list[Ungrouped]:
        found = None if self._is_done else self._find()
        self._is_done = True
        return [found] if found else []

    def _find(self) -> Ungrouped | None:
        kinds = {rank: facts.figures.ungrouped for rank, facts in self._state.ranks.items()}
        ranks = [rank for rank, kind in kinds.items() if kind]
        if len(ranks) < 2:
            return None
        hosts = Counter(self._state.roster.host_of(rank) for rank in ranks)
        # One worker on each host may well start that host's ranks.
        is_by_design = kinds[ranks[0]] == "spawn" and max(hosts.values()) == 1
        return None if is_by_design else Ungrouped(ranks, kinds[ranks[0]])
