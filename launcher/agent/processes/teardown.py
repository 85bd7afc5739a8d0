"""Ending a set of processes: politely, in order, then by force, with every wait bounded."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import psutil

from launcher.agent.devices import mps
from launcher.agent.processes import procs
from launcher.agent.processes.filters import OutputFilters
from launcher.common.timing import KILL_WAIT, kill_wait
from launcher.protocol import ProcessInfo, TornDown

_LEFTOVER_GRACE = 2.0
_FILTER_NOTICE = 0.5  # a filter that uses up the grace still gets SIGTERM before SIGKILL


def is_gpu_worker(env: dict[str, str]) -> bool:
    """Whether these are the variables of a worker that may use a GPU. A CPU worker's mask is empty."""
    return "LAUNCH_RANK" in env and env.get("CUDA_VISIBLE_DEVICES") != ""


class HeldCommand(Protocol):
    """A watched command that is being stopped."""

    first: list[psutil.Process]
    signum: int
    """What `first` get."""
    shells: set[psutil.Process]
    suspended: set[psutil.Process]

    def release(self) -> None: ...


class Teardown:
    """Call `step` until it returns the result, pausing for `pause` in between.

    `first` are signalled alone: a signal to their DataLoader workers would break the checkpoint that they are
    about to save. With `finished`, whatever `find` returns gets the grace to end by itself. With `uses_gpus`,
    killed processes get longer to go. An MPS service is left running, and listed in `spared`. Filters that
    are passing output on may use the grace to finish. A `command` has its own choice of the first, and
    holds others until their turn has come.
    """

    def __init__(
        self,
        find: Callable[[], list[psutil.Process]],
        first: Iterable[psutil.Process],
        grace: float,
        finished: bool = False,
        uses_gpus: bool = False,
        command: HeldCommand | None = None,
    ) -> None:
        self.spared: list[psutil.Process] = []
        self.lingering: list[psutil.Process] = []
        """Killed longer ago than a CPU process would take to go, and still waited for."""
        self._kill_wait = kill_wait(uses_gpus)
        self._find = find
        self._first = [process for process in first if not mps.is_service(process)]
        self._command = command
        self._has_asked_the_rest = False
        self._began = time.monotonic()
        self._finished = finished
        self._ask_at = self._began + (grace if finished else 0)
        self._kill_at = self._ask_at + (_LEFTOVER_GRACE if finished else grace)
        self._filters = OutputFilters(self._first)
        if command:
            self._first = command.first
        self._ask_filters_at = self._began + grace - _FILTER_NOTICE
        self._first_kill: float | None = None
        self._asked: set[psutil.Process] = set()
        self._forced: dict[psutil.Process, ProcessInfo] = {}
        self._leftovers: list[ProcessInfo] = []
        self._empty_looks = 0

    @property
    def pause(self) -> float:
        if self._empty_looks:
            return 0.0
        return min(0.2, 0.01 + (time.monotonic() - self._began) / 10)

    def hurry(self, grace: float) -> None:
        now = time.monotonic()
        self._ask_at = min(self._ask_at, now)
        self._kill_at = min(self._kill_at, now + grace)
        self._ask_filters_at = min(self._ask_filters_at, now + grace - _FILTER_NOTICE)

    def skip_gpu_wait(self) -> None:
        """Waits for killed processes only as long as in a CPU job."""
        self._kill_wait = KILL_WAIT

    def step(self) -> TornDown | None:
        now = time.monotonic()
        alive = []
        self.spared = []
        for process in self._find():
            if mps.is_service(process):
                self.spared.append(process)
            else:
                alive.append(process)
        # One look can miss a process that forks and exits while the table is being read.
        self._empty_looks = 0 if alive else self._empty_looks + 1
        if self._first_kill is None:
            since_kill = 0.0
        else:
            since_kill = now - self._first_kill
        if self._empty_looks >= 2 or since_kill > self._kill_wait:
            forced = list(self._forced.values())
            return TornDown(forced[:500], self._leftovers[:500], procs.describe_all(alive))
        self.lingering = alive if since_kill > KILL_WAIT else []
        if now >= self._kill_at:
            self._first_kill = self._first_kill or now
            for process in alive:
                if process not in self._forced:
                    self._forced[process] = procs.describe(process)
                procs.send(process, signal.SIGKILL)
        elif now >= self._ask_at:
            if now < self._ask_filters_at:
                filters = self._filters.at_work(alive)
            else:
                filters = set()
            first = [process for process in self._first if process not in filters and procs.is_alive(process)]
            if first:
                self._ask_the_first(first, alive)
            else:
                self._ask_the_rest([process for process in alive if process not in filters], alive)
        return None

    def _ask_the_first(self, first: list[psutil.Process], alive: list[psutil.Process]) -> None:
        if self._command:
            self._ask(first, self._command.signum, wake=set(alive) - self._command.suspended)
        else:
            self._ask(first, signal.SIGTERM, wake=alive)

    def _ask_the_rest(self, rest: list[psutil.Process], alive: list[psutil.Process]) -> None:
        command = self._command
        # What a script's trap starts may be copying the checkpoint.
        if command and self._has_asked_the_rest and not command.shells.isdisjoint(alive):
            return
        self._has_asked_the_rest = True
        self._ask(rest, signal.SIGTERM, wake=alive)
        if command:
            command.release()

    def _ask(self, targets: list[psutil.Process], signum: int, wake: Iterable[psutil.Process]) -> None:
        fresh = [process for process in targets if process not in self._asked]
        self._asked.update(fresh)
        if self._finished:
            self._leftovers += procs.describe_all(fresh)
        for process in fresh:
            procs.send(process, signum)
        if fresh:
            for process in wake:
                procs.send(process, signal.SIGCONT)  # a stopped process cannot act on a signal

    def run(self) -> TornDown:
        while (result := self.step()) is None:
            time.sleep(self.pause)
        return result
