"""Keeping the probe away from CUDA while a graph is being captured, which a query from any thread would break."""

from __future__ import annotations

from _thread import allocate_lock, get_ident
from time import CLOCK_REALTIME, clock_gettime_ns

from ..hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

_LONGEST_DELAY = 30.0


class Captures:
    """Knows when a CUDA graph is being captured, and keeps our queries out of that time."""

    def __init__(self) -> None:
        self.period = range(0)
        """From the start of the first to the end of the latest, on the flight recorder's clock."""
        self._capturing: set[int] = set()
        self._querying = allocate_lock()

    def watch(self, graphs: Any) -> None:
        wrap(graphs.CUDAGraph, "capture_begin", before=self._begin)
        wrap(graphs.CUDAGraph, "capture_end", after=self._end)

    @property
    def is_under_way(self) -> bool:
        return bool(self._capturing)

    def outside_of_any(self, query: Callable[[], T]) -> T | None:
        """The query's result, or None during a capture. One that begins meanwhile waits for the query."""
        with self._querying:
            return None if self._capturing else query()

    def after_fork(self) -> None:
        self._querying = allocate_lock()

    def _begin(self, _: object) -> None:
        self._extend_period()
        self._capturing.add(get_ident())
        if self._querying.acquire(timeout=_LONGEST_DELAY):
            self._querying.release()

    def _end(self, *_: object) -> None:
        self._extend_period()
        self._capturing.discard(get_ident())

    def _extend_period(self) -> None:
        now = clock_gettime_ns(CLOCK_REALTIME)
        self.period = range(self.period.start or now, now + 1)
