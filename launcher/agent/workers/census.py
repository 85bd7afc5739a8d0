"""Keeping the run's record of its processes up to date."""

from __future__ import annotations

import time
from collections.abc import Callable

import psutil

from launcher.agent.processes import procs
from launcher.agent.processes.children import Children
from launcher.agent.processes.registry import Registration
from launcher.agent.workers.group import WorkerGroup
from launcher.common.timing import RunningClock

_MOST_PROCESSES = 4096
_LEAST_PAUSE = 1.0
_PAUSE_PER_CPU_SECOND = 1000


class Census:
    """Writes the job's processes into its registration, so that `launch cleanup` finds them after the agent's death."""

    def __init__(
        self,
        children: Children,
        group: WorkerGroup,
        registration: Registration,
        clock: RunningClock,
        on_take: Callable[[list[psutil.Process]], None],
    ) -> None:
        """`on_take` gets the job's processes, each time."""
        self._on_take = on_take
        self._children = children
        self._group = group
        self._registration = registration
        self._clock = clock
        self._births = procs.Births()
        self._numbers: dict[int, int] = {}
        """Each worker's pid and number, as last written."""
        self._processes: list[psutil.Process] = []
        self._started = 0.0
        self._due = 0.0

    def note_start(self) -> None:
        """To be called when workers have been started."""
        self._started = self._clock.now()
        self._due = self._started

    def take_if_due(self) -> None:
        if not self._group.workers or self._clock.now() < self._due:
            return
        began = time.process_time()
        self._take()
        cost = time.process_time() - began
        # Reading the process table is kept to a thousandth of the time, however large it is, except while
        # the job is young and still starting its helpers.
        now = self._clock.now()
        pause = min(cost * _PAUSE_PER_CPU_SECOND, (now - self._started) / 2)
        self._due = now + max(_LEAST_PAUSE, pause)

    def _take(self) -> None:
        numbers = {worker.process.pid: worker.number for worker in self._group.running if worker.process}
        if (
            self._births.any_new() or numbers != self._numbers
        ):  # a standby becomes a worker without being born
            self._numbers = numbers
            self._processes = self._children.of_the_job()[:_MOST_PROCESSES]
            pids = [each.pid for each in self._processes]
            self._registration.note_processes(
                [(pid, procs.start_time(pid), numbers.get(pid)) for pid in pids]
            )
        self._registration.refresh()
        self._on_take(self._processes)
