"""Ending an attempt's processes without blocking the agent's event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import psutil

from launcher import protocol as p
from launcher.agent.processes.children import Children
from launcher.agent.processes.teardown import Teardown
from launcher.agent.workers.group import WorkerGroup
from launcher.agent.workers.shared_files import SharedFilesWatch
from launcher.common import faults
from launcher.common.timing import GPU_KILL_WAIT
from launcher.common.waiting import Wakeup

_MOST_PIDS_SHOWN = 8


class AttemptTeardown:
    """Drives a `Teardown` at the end of each attempt, and tells the user of processes that stay.

    A fault in what only accompanies the teardown, such as the last look at shared files, does not stop it.
    """

    def __init__(self, children: Children, group: WorkerGroup, warn: Callable[[str], None]) -> None:
        self._children = children
        self._group = group
        self._warn = warn
        self._teardown: Teardown | None = None
        self._last_exit = Wakeup()
        self._spared: set[int] = set()
        """The pids of the MPS services that the user has been told of."""

    def start(self, stop: p.Stop, uses_gpus: bool, shared: SharedFilesWatch | None) -> Awaitable[p.TornDown]:
        """Dismisses the workers at once. The rest happens while the result is awaited."""
        first = self._group.dismiss()
        command = self._group.stop_the_command(first, stop.asked_by)
        self._teardown = Teardown(
            self._children.of_the_job, first, stop.grace, stop.finished, uses_gpus, command
        )
        if stop.hurry:
            self._teardown.skip_gpu_wait()
        return self._run(self._teardown, stop.finished, shared)

    def hurry(self, stop: p.Stop) -> None:
        """Shortens the teardown that is under way, as a later `Stop` asks."""
        if self._teardown is None:
            return
        if not stop.finished:
            self._teardown.hurry(stop.grace)
        if stop.hurry:
            self._teardown.skip_gpu_wait()

    def note_exit(self) -> None:
        if not self._group.running:
            self._last_exit.wake()

    async def _run(
        self, teardown: Teardown, is_finished: bool, shared: SharedFilesWatch | None
    ) -> p.TornDown:
        if shared and not is_finished:
            with faults.contained():
                await shared.before_stop()
        result = await self._step_to_the_end(teardown)
        self._tell_of_mps(teardown.spared)
        self._children.reap()
        with faults.contained():
            self._group.close_output()
        if shared:
            with faults.contained():
                await shared.after_teardown(result, is_finished)
        return result

    async def _step_to_the_end(self, teardown: Teardown) -> p.TornDown:
        has_warned = False
        while (result := teardown.step()) is None:
            if teardown.lingering and not has_warned:
                has_warned = True
                self._warn(
                    f"killed processes are still there (pid {_pids(teardown.lingering)}), perhaps releasing GPU "
                    f"memory. They get up to {GPU_KILL_WAIT:g} s; a second Ctrl-C skips the wait"
                )
            with faults.contained():
                self._group.debuggers.dismiss()
            await asyncio.wait([self._last_exit.next()], timeout=teardown.pause)
        return result

    def _tell_of_mps(self, spared: list[psutil.Process]) -> None:
        new = [process for process in spared if process.pid not in self._spared]
        if new:
            self._spared.update(process.pid for process in new)
            self._warn(
                f"the job started MPS (pid {_pids(new)}), which is left running since others may use it\n"
                "  To end it: echo quit | nvidia-cuda-mps-control"
            )


def _pids(processes: list[psutil.Process]) -> str:
    shown = [str(process.pid) for process in processes[:_MOST_PIDS_SHOWN]]
    if len(processes) > _MOST_PIDS_SHOWN:
        shown.append("...")
    return ", ".join(shown)
