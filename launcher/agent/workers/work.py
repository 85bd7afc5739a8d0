"""For how long each worker has shown no sign of work, by what the kernel counts for it and for its children."""

from __future__ import annotations

import itertools
import time
from typing import NamedTuple

import psutil

from launcher.agent.inspect import syscalls
from launcher.agent.processes import procs
from launcher.agent.workers import usage
from launcher.agent.workers.group import WorkerGroup, WorkerProcess
from launcher.agent.workers.idleness import SHORT_SLEEP, IdleClock, Interval, Sign, is_a_short_pause, sign_of
from launcher.agent.workers.probes import Probe
from launcher.agent.workers.usage import Usage

_INTERVAL = 0.9
_FRESH = 2.5  # a probe that can run reports more often than this
_STILL = 0.4
_MOST_CHILDREN = 512
_MOST_RECEIVERS = 32
_TABLE_SHARE = 0.005


class _Reading(NamedTuple):
    """The kernel's counts for one worker and its children, at one time."""

    time: float
    processes: dict[int, Usage]
    threads: dict[int, Usage]
    receivers: list[int]
    unwritten: int
    waits: str
    arrivals: int


class WorkMeter:
    """It reads nothing for a worker whose probe sees it advance."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._watched: dict[Probe, tuple[_Reading, IdleClock]] = {}
        self._table = procs.Table()
        self._births = procs.Births()
        self._due = self._table_due = 0.0
        self._unwritten = 0
        """The host's unwritten bytes, as of the last time that a worker was seen to wait for a disk."""

    def idle(self, now: float) -> list[tuple[int, float]]:
        """Each rank that is idle, with the seconds for which it has been."""
        if now >= self._due and (self._group.running or self._watched):
            self._due = now + _INTERVAL
            self._measure(now)
        idle: dict[int, float] = {}
        for rank, _, probe in self._group.running_ranks:
            seconds = self._watched[probe][1].seconds if probe in self._watched else 0.0
            # Two jobs below a watched command may both have this rank.
            idle[rank.rank] = min(seconds, idle.get(rank.rank, seconds))
        return [(rank, round(seconds, 1)) for rank, seconds in idle.items() if seconds]

    def _measure(self, now: float) -> None:
        began = time.process_time()
        is_renewed = now >= self._table_due and self._births.any_new()
        if is_renewed:
            self._table = procs.Table()
        known, self._watched = self._watched, {}
        for _, worker, probe in self._group.running_ranks:
            if probe is None or not probe.thread_activity:
                continue
            silence = time.monotonic() - probe.status_heard
            if probe.thread_activity["still"] < _STILL and silence < _FRESH:
                continue
            before, clock = known.get(probe, (None, IdleClock()))
            waits = probe.thread_activity["waits"] if silence < _FRESH else ""
            reading = self._read(now, worker, probe, waits, before.threads if before else {})
            if probe.pid in reading.processes and probe.thread_activity["thread"] in reading.threads:
                if before:
                    sign = _sign(_between(before, reading, probe), probe, clock.seconds)
                    clock.add(sign, now - before.time)
                clock.seconds = min(clock.seconds, probe.thread_activity["still"] + silence)
                self._watched[probe] = reading, clock
        if is_renewed:
            self._table_due = now + (time.process_time() - began) / _TABLE_SHARE

    def _family(self, worker: WorkerProcess, probe: Probe) -> list[psutil.Process]:
        """The processes whose work counts as the rank's: all below its worker, but for other ranks and theirs."""
        family = [worker.process] if worker.process else []
        ranks = set()
        if worker.watched:
            ranks = {each.process for each in worker.watched.running}
            family = [each for each in family if each not in ranks]
            family += filter(None, [probe.process])
        for process in family:
            children = [each for each in self._table.children(process) if each not in ranks]
            family += children[: max(0, _MOST_CHILDREN - len(family))]
        return family

    def _read(
        self, now: float, worker: WorkerProcess, probe: Probe, waits: str, earlier: dict[int, Usage]
    ) -> _Reading:
        family = self._family(worker, probe)
        thread_activity = probe.thread_activity
        theirs = {thread_activity["thread"], *thread_activity["receivers"], *thread_activity["event_loops"]}
        children = [each.pid for each in family if each.pid != probe.pid]
        receivers = list(itertools.islice(usage.threads_on_tcp(children), _MOST_RECEIVERS))
        threads = {thread: usage.of_thread(probe.pid, thread) for thread in thread_activity["own_threads"]}
        for pid, thread in [*((probe.pid, thread) for thread in theirs), *receivers]:
            threads[thread] = usage.with_wakeups(pid, thread, earlier.get(thread))
        trainer = threads[thread_activity["thread"]]
        if trainer and trainer.is_in_kernel:
            self._unwritten = usage.unwritten_bytes()
        return _Reading(
            now,
            {each.pid: used for each in family if (used := usage.of_process(each.pid))},
            {thread: used for thread, used in threads.items() if used},
            [*thread_activity["receivers"], *(thread for _, thread in receivers)],
            self._unwritten,
            waits,
            thread_activity["arrivals"],
        )


def _sign(interval: Interval, probe: Probe, idle: float) -> Sign:
    sign = sign_of(interval)
    if sign is Sign.CLEAR or interval.waits not in ("", "sleep") or idle > SHORT_SLEEP:
        return sign
    sleep_left = syscalls.current(probe.pid, probe.thread_activity["thread"]).sleep_left
    return Sign.CLEAR if is_a_short_pause(idle, sleep_left) else sign


def _between(before: _Reading, after: _Reading, probe: Probe) -> Interval:
    def of_threads(threads: list[int]) -> Usage:
        known = [each for each in threads if each in before.threads and each in after.threads]
        return usage.total(after.threads[each].since(before.threads[each]) for each in known)

    spent = {pid: used.since(before.processes.get(pid, Usage())) for pid, used in after.processes.items()}
    thread_activity = probe.thread_activity
    is_in_kernel = after.threads[thread_activity["thread"]].is_in_kernel
    return Interval(
        seconds=after.time - before.time,
        # A loop that polls is now and then caught between two of its sleeps.
        waits=after.waits or before.waits,
        thread=of_threads([thread_activity["thread"]]),
        other_threads=spent.pop(probe.pid).since(
            of_threads([thread_activity["thread"], *thread_activity["own_threads"]])
        ),
        children=usage.total(spent.values()),
        received=of_threads(after.receivers).wakeups,
        events=of_threads(thread_activity["event_loops"]).wakeups,
        arrivals=after.arrivals - before.arrivals,
        flushed=abs(after.unwritten - before.unwritten) if is_in_kernel else 0,
    )
