"""Ending a set of processes: politely, in order, then by force, with every wait bounded."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable

import psutil

from launcher.agent import processes
from launcher.common.protocol import ProcessInfo, Swept
from launcher.common.timing import KILL_WAIT

_LEFTOVER_GRACE = 2.0


class Sweep:
    """Call `step` until it returns the result, pausing for `pause` in between.

    `first` are signalled alone: a signal to their DataLoader workers would break the checkpoint that they are
    about to save. With `finished`, whatever `find` returns gets the grace to end by itself.
    """

    def __init__(
        self,
        find: Callable[[], list[psutil.Process]],
        first: Iterable[psutil.Process],
        grace: float,
        finished: bool = False,
    ) -> None:
        self._find = find
        self._first = list(first)
        self._began = time.monotonic()
        self._finished = finished
        self._ask_at = self._began + (grace if finished else 0)
        self._kill_at = self._ask_at + (_LEFTOVER_GRACE if finished else grace)
        self._first_kill: float | None = None
        self._asked: set[psutil.Process] = set()
        self._forced: dict[psutil.Process, ProcessInfo] = {}
        self._leftovers: list[ProcessInfo] = []
        self._empty_looks = 0

    @property
    def pause(self) -> float:
        return 0.0 if self._empty_looks else min(0.2, 0.01 + (time.monotonic() - self._began) / 10)

    def hurry(self, grace: float) -> None:
        now = time.monotonic()
        self._ask_at = min(self._ask_at, now)
        self._kill_at = min(self._kill_at, now + grace)

    def step(self) -> Swept | None:
        now = time.monotonic()
        alive = self._find()
        # One look can miss a process that forks and exits while the table is being read.
        self._empty_looks = 0 if alive else self._empty_looks + 1
        if self._empty_looks >= 2 or (self._first_kill is not None and now > self._first_kill + KILL_WAIT):
            forced = list(self._forced.values())
            return Swept(forced[:500], self._leftovers[:500], processes.describe_all(alive))
        if now >= self._kill_at:
            self._first_kill = self._first_kill or now
            for process in alive:
                if process not in self._forced:
                    self._forced[process] = processes.describe(process)
                processes.send(process, signal.SIGKILL)
        elif now >= self._ask_at:
            self._ask([process for process in self._first if processes.is_alive(process)] or alive, alive)
        return None

    def _ask(self, targets: list[psutil.Process], alive: list[psutil.Process]) -> None:
        fresh = [process for process in targets if process not in self._asked]
        self._asked.update(fresh)
        if self._finished:
            self._leftovers += processes.describe_all(fresh)
        for process in fresh:
            processes.send(process, signal.SIGTERM)
        for process in alive if fresh else ():
            processes.send(process, signal.SIGCONT)  # a stopped process cannot act on SIGTERM

    def run(self) -> Swept:
        while (result := self.step()) is None:
            time.sleep(self.pause)
        return result
