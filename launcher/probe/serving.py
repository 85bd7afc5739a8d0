"""Noticing that a wait with a timeout has ended because something arrived, as a request does at a server.

Neither a stack nor the kernel's counts tell that from a wait that has merely timed out.
"""

from __future__ import annotations

from _thread import get_ident

from .hooks import wrap
from .system import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SELECTORS = ("SelectSelector", "PollSelector", "EpollSelector")
_MOST_THREADS = 256


class Arrivals:
    """Counts the waits in a selector that ended because something arrived. They show that a server is at work."""

    def __init__(self) -> None:
        self.count = 0
        """In all threads."""
        self._latest: dict[int, float] = {}

    def watch(self, selectors: Any) -> None:
        for name in _SELECTORS:
            if hasattr(selectors, name):
                wrap(getattr(selectors, name), "select", after=self._note)

    def latest_in(self, thread: int) -> float:
        """When something last arrived for the thread, or 0."""
        return self._latest.get(thread, 0.0)

    def _note(self, ready: list[object], _: object) -> None:
        if ready:
            if len(self._latest) > _MOST_THREADS:
                self._latest.clear()
            self._latest[get_ident()] = now()
            self.count += 1
