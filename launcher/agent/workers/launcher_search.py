"""Finding other launchers among a plain launch's processes, where no probe has seen them start."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import psutil

from launcher import protocol as p
from launcher.agent.processes import procs
from launcher.agent.workers.group import WorkerGroup
from launcher.common.threads import in_thread
from launcher.probe.other_launchers import launcher_in

_MOST_PROCESSES = 256


class LauncherSearch:
    """Reads the command lines of the job's processes, until it finds a launcher or a worker has joined a group."""

    def __init__(self, group: WorkerGroup, send: Callable[[p.Report], object]) -> None:
        self._group = group
        self._send = send
        self._is_wanted = False
        self._has_found = False
        self._read_last: list[psutil.Process] = []
        self._had_a_shell = False
        self._reading: asyncio.Future[None] | None = None

    def note_start(self, order: p.Start) -> None:
        self._is_wanted = not (order.watching or order.independent)
        for worker in order.workers[:1]:
            self._note(launcher_in(worker["argv"]))

    def look_at(self, processes: list[psutil.Process]) -> None:
        is_reading = self._reading and not self._reading.done()
        if not self._is_wanted or self._has_found or is_reading:
            return
        processes = processes[:_MOST_PROCESSES]
        # A shell may yet become a launcher, with no new process to show it.
        if processes != self._read_last or self._had_a_shell:
            self._read_last = processes
            self._reading = asyncio.ensure_future(self._read(processes))

    async def _read(self, processes: list[psutil.Process]) -> None:
        self._had_a_shell = any(map(procs.is_shell, processes))
        # The command line of a process that is stuck in the kernel can block its reader.
        command_lines = await in_thread(lambda: [procs.command_line(each) for each in processes])
        self._group.probes.catch_up()
        probes = [self._group.probes.of(number) for number in self._group.workers]
        if any(probe and (probe.has_joined or probe.status.get("progress_count")) for probe in probes):
            self._is_wanted = False  # what a rank starts is side work
        for words in command_lines:
            self._note(launcher_in(words))

    def _note(self, launcher: str | None) -> None:
        if launcher and self._is_wanted and not self._has_found:
            self._has_found = True
            self._send(p.StartsOwnRanks(launcher))
