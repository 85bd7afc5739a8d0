"""Warning, once, that a watched command is at work and shows no rank."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Container

import psutil

from launcher import protocol as p
from launcher.agent.devices.gpus import GpuReader
from launcher.agent.processes import procs
from launcher.agent.processes.children import Children
from launcher.agent.workers import unseen_reasons
from launcher.agent.workers.group import WorkerGroup
from launcher.agent.workers.probes import SITE
from launcher.agent.workers.unseen_reasons import Descendant
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.common.timing import RunningClock
from launcher.probe.other_launchers import is_python

_LEAST_PAUSE = 1.0
_PAUSE_PER_CPU_SECOND = 200
_GPU_INTERVAL = 10.0
_MOST_PROCESSES = 64
_MOST_MAPS_BYTES = 1 << 20
_BUSY_CORES = 0.05
_BUSY_HOST_CORES = 0.5
_BUSY_GPU_PERCENT = 10


class UnseenRanks:
    """Looks at a watched command's processes while none of them is a rank, and at no other time."""

    def __init__(
        self,
        children: Children,
        group: WorkerGroup,
        gpus: GpuReader,
        clock: RunningClock,
        warn: Callable[[str], None],
    ) -> None:
        self._children = children
        self._group = group
        self._gpus = gpus
        self._clock = clock
        self._warn = warn
        self._watching: p.Watching | None = None
        self._has_warned = False
        self._looking: asyncio.Future[None] | None = None
        self._started = self._due = self._gpus_due = 0.0
        self._counted = (0.0, 0.0, 0.0)
        """The time of the last look, and the CPU seconds of the command and of the host until then."""

    def note_start(self, order: p.Start) -> None:
        self._watching = order.watching
        self._started = self._clock.now()
        self._due = self._started + _LEAST_PAUSE

    def look_if_due(self) -> None:
        is_looking = self._looking and not self._looking.done()
        if self._clock.now() >= self._due and not is_looking and self._is_blind():
            self._looking = asyncio.ensure_future(self._look())

    def _is_blind(self) -> bool:
        if self._has_warned or not self._watching or self._group.running_ranks:
            return False
        if not self._group.probes.variables_for_watching():  # the fault is the host's, and has been told
            return False
        return any(not worker.asked for worker in self._group.running)

    def _has_seen_any(self) -> bool:
        return any(worker.watched and worker.watched.has_seen_any for worker in self._group.running)

    def _is_overdue(self) -> bool:
        if not (self._watching and self._watching["expects_ranks"]):
            return False
        return not self._has_seen_any() and self._clock.now() >= self._started + unseen_reasons.PATIENCE

    async def _look(self) -> None:
        began = time.process_time()
        self._due = self._clock.now() + _LEAST_PAUSE
        found = self._children.of_the_job()[:_MOST_PROCESSES]
        commands = {worker.process for worker in self._group.running}
        has_seen_any = self._has_seen_any()

        def describe() -> list[Descendant]:
            return _describe_all(_without_leftovers(found, commands) if has_seen_any else found)

        # The memory of a process that is stuck in the kernel can block its reader.
        processes = await in_thread(describe)
        self._due += (time.process_time() - began) * _PAUSE_PER_CPU_SECOND
        are_cpus_busy = self._are_cpus_busy(processes)
        warning = unseen_reasons.certain_reason(processes, SITE)
        if (
            processes
            and not warning
            and self._is_overdue()
            and (are_cpus_busy or await self._are_gpus_busy())
        ):
            warning = unseen_reasons.likely_reason(processes, SITE)
        if warning and self._is_blind():
            self._has_warned = True
            self._warn(warning)

    def _are_cpus_busy(self, processes: list[Descendant]) -> bool:
        """Since the last call."""
        host = psutil.cpu_times()
        before = self._counted
        self._counted = (
            self._clock.now(),
            sum(each.cpu_seconds for each in processes),
            host.user + host.system,
        )
        seconds, by_the_command, by_the_host = (now - then for now, then in zip(self._counted, before))
        if unseen_reasons.starts_work_elsewhere(processes) and by_the_host > seconds * _BUSY_HOST_CORES:
            return True
        return by_the_command > seconds * _BUSY_CORES

    async def _are_gpus_busy(self) -> bool:
        planned = {each["uuid"] for each in self._watching["gpus"]} if self._watching else set()
        if not planned or self._clock.now() < self._gpus_due:
            return False
        self._gpus_due = self._clock.now() + _GPU_INTERVAL
        inventory = await self._gpus.inventory()
        return any(
            (gpu["busy"] or 0) >= _BUSY_GPU_PERCENT for gpu in inventory.gpus if gpu["uuid"] in planned
        )


def _without_leftovers(
    processes: list[psutil.Process], commands: Container[psutil.Process | None]
) -> list[psutil.Process]:
    """A rank's compile workers have its variables and lack our hook, and they outlive it for a moment."""
    kept = []
    gone = {os.getpid()}  # the agent adopts the orphans
    for process in processes:
        with debuglog.suppress(psutil.Error):
            is_exiting = not process.cmdline()
            if is_exiting or (process.ppid() in gone and process not in commands):
                gone.add(process.pid)
            else:
                kept.append(process)
    return kept


def _describe_all(processes: list[psutil.Process]) -> list[Descendant]:
    """Parents must come before their children."""
    described = []
    trainers_and_theirs = set()
    for process in processes:
        with debuglog.suppress(psutil.Error, OSError):
            each = _describe(process)._replace(is_below_a_trainer=process.ppid() in trainers_and_theirs)
            if each.is_below_a_trainer or (each.has_torch and not unseen_reasons.why_no_hook(each, SITE)):
                trainers_and_theirs.add(process.pid)
            described.append(each)
    return described


def _describe(process: psutil.Process) -> Descendant:
    words = process.cmdline()
    # With its ended children, or a script that runs one short program after another would seem idle.
    cpu_seconds = sum(process.cpu_times()[:4])
    # A process that has changed its title, as Ray's workers do, has overwritten its variables with that.
    if not (words and is_python(words[0]) and procs.is_python(process)):
        return Descendant(words, cpu_seconds)
    env = process.environ()
    has_torch = _has_torch(process.pid)
    if process.cmdline() != words:  # it has ended or become another program, and `env` may be empty for that
        return Descendant(words, cpu_seconds)
    return Descendant(words, cpu_seconds, env, has_torch)


def _has_torch(pid: int) -> bool:
    with debuglog.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
        return b"/libtorch" in maps.read(_MOST_MAPS_BYTES)
    return False
