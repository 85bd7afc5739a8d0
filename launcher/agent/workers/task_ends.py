"""Ending one task while the others go on, and ending what each leaves behind before its exit is reported."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable

import psutil

from launcher.agent.processes import procs
from launcher.agent.processes.children import Children
from launcher.agent.processes.teardown import Teardown
from launcher.common import debuglog


class TaskEnd:
    """Ends one task's processes: those in its session, those with its LAUNCH_RANK, and their children."""

    def __init__(self, children: Children, pid: int, worker: int, grace: float, uses_gpu: bool) -> None:
        self.leftovers: list[str] = []
        """The commands of those that had to be ended."""
        self._children = children
        self._pid = pid
        self._worker = str(worker)
        self._grace = grace
        self._uses_gpu = uses_gpu
        self._teardown: Teardown | None = None
        self._work: asyncio.Future[None] | None = None
        self._report: Callable[[], None] | None = None

    @property
    def has_begun(self) -> bool:
        return self._teardown is not None or self._report is not None

    def cut(self, first: list[psutil.Process]) -> None:
        """Ends the task, with the grace. `first` are its training processes."""
        self._begin(Teardown(self._find, first, self._grace, uses_gpus=self._uses_gpu))

    def after_exit(self, report: Callable[[], None]) -> None:
        """Calls `report` once nothing of the task is left."""
        self._report = report
        if self._work is None or self._work.done():
            self._begin(Teardown(self._find, [], self._grace, finished=True, uses_gpus=self._uses_gpu))

    def hand_over(self) -> None:
        """The whole host is about to be torn down."""
        if self._work:
            self._work.cancel()
        self._finish()

    def _begin(self, teardown: Teardown) -> None:
        self._teardown = teardown
        self._work = asyncio.ensure_future(self._run(teardown))

    async def _run(self, teardown: Teardown) -> None:
        while (result := teardown.step()) is None:
            await asyncio.sleep(teardown.pause)
        self.leftovers = [each["command"] for each in result.leftovers]
        self._finish()

    def _finish(self) -> None:
        report, self._report = self._report, None
        if report:
            report()

    def _find(self) -> list[psutil.Process]:
        found: dict[int, psutil.Process] = {}
        for process in self._children.of_the_job():  # parents come first
            with debuglog.suppress(psutil.Error, OSError):
                is_near = process.ppid() in found or os.getsid(process.pid) == self._pid
                if is_near or procs.environment(process).get("LAUNCH_RANK", "").strip() == self._worker:
                    found[process.pid] = process
        return list(found.values())
