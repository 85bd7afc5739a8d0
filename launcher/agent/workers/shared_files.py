"""Watching the files that `--share` names, for as long as an attempt lasts."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable

from launcher import protocol as p
from launcher.agent.processes import procs
from launcher.agent.workers.group import WorkerGroup, WorkerProcess
from launcher.agent.workers.probes import Probe
from launcher.agent.workers.ranks import RankProcess
from launcher.agent.workers.watched import WatchedRank
from launcher.common import debuglog, runtime
from launcher.common.threads import in_thread
from launcher.transfer.host import save_tracker
from launcher.transfer.host.changes import Changes
from launcher.transfer.host.save_tracker import Exit, SaveTracker

_LOOK_INTERVAL = 0.25
_PAUSE_PER_CPU_SECOND = (
    20  # so that looking takes at most a twentieth of a core, however many files there are
)
_WAIT_BEFORE_STOP = 0.5
_WAIT_AFTER_TEARDOWN = 3.0


class SharedFilesWatch:
    """Tells a `SaveTracker` how the workers fare. Each look is taken in a thread, since the disk may hang."""

    def __init__(
        self, order: p.WatchShared, folder: str, group: WorkerGroup, now: Callable[[], float]
    ) -> None:
        self._order = order
        self._folder = folder
        self._group = group
        self._now = now
        self._changes = Changes(folder)
        self._tracker: SaveTracker
        self._turn = asyncio.Lock()
        self._counted = set(group.workers.values())
        """The workers whose exits need no more attention, beginning with those of the last attempt."""
        self._handling: set[RankProcess] = set()
        self._exits: list[Exit] = []
        self._killed: set[Probe] = set()
        self._tasks: set[asyncio.Future[float]] = set()
        self._looking: asyncio.Future[None] | None = None
        self._finishing: asyncio.Future[None] | None = None
        self._is_collected = False
        self._failed_rank: WatchedRank | None = None
        """The latest rank to fail below a watched command, unless another job has trained on since."""

    async def start(self) -> p.Activity:
        self._tracker = await in_thread(lambda: SaveTracker(self._folder, self._order, self._now()))
        await in_thread(self._watch_folders)
        self._looking = asyncio.ensure_future(self._keep_looking())
        return self._tracker.activity()

    def note_exit(self) -> None:
        for worker in self._group.workers.values():
            if worker.code is not None and worker not in self._counted:
                self._counted.add(worker)
                self._exits.append(self._exit_of(worker, worker.code))
        self._look_soon()

    def note_rank(self, rank: WatchedRank) -> None:
        """Takes a rank below a watched command that has joined, or has ended."""
        if rank.code is not None:
            self._exits.append(self._how_it_ended(rank, rank.code))
            if rank.code:
                self._failed_rank = rank
            self._look_soon()
        if self._failed_rank and self._is_outlived(self._failed_rank):
            self._failed_rank = None
            self._look_soon(self._tracker.revive)

    def _is_outlived(self, failed: WatchedRank) -> bool:
        """Whether that rank's job is gone, and another is at work: a restart, the next job, or one beside it."""
        running = [each.facts for each in self._group.running_ranks if isinstance(each.facts, WatchedRank)]
        has_a_peer_left = any(_are_peers(each, failed) for each in running)
        return not has_a_peer_left and any(each.claim["stage"] == "joined" for each in running)

    async def before_stop(self) -> None:
        """Takes a look just before the signal, to tell what the workers save in their grace."""
        table = procs.Table()
        for rank, worker, _ in self._group.running_ranks:
            trainers = self._group.trainers(worker, table)
            if worker.watched:
                self._counted.add(worker)  # it is ended after its ranks, and how says nothing of their files
                trainers = [rank.process] if rank.process else []
            if any(procs.handles(each, signal.SIGTERM) for each in trainers):
                self._handling.add(rank)
        await asyncio.wait([self._look_soon(self._tracker.note_stop)], timeout=_WAIT_BEFORE_STOP)

    async def after_teardown(self, teardown: p.TornDown, is_finished: bool) -> None:
        """Takes the last look. The agent may leave at once afterwards."""
        self._finishing = self._finishing or asyncio.ensure_future(self._finish(teardown, is_finished))
        await asyncio.wait([self._finishing], timeout=_WAIT_AFTER_TEARDOWN)

    async def answer(self, request: p.LookAtShared) -> p.Activity:
        if self._finishing:
            await self._finishing
            self._is_collected = True
        elif request.is_ending:
            await self._look_soon(self._tracker.end_life)
        async with self._turn:
            return self._tracker.activity(request.wants_baseline)

    def close(self) -> None:
        if self._looking:
            self._looking.cancel()
        if self._is_collected:
            with debuglog.suppress(OSError):
                runtime.remove(save_tracker.activity_file(self._order.key))

    def _exit_of(self, worker: WorkerProcess, code: int) -> Exit:
        if self._has_lost_its_trainer(worker):  # a wrapper script's exit code may not say so
            code = -signal.SIGTERM if worker.asked else -signal.SIGKILL
        if worker.watched and code == 0 and self._failed_rank:  # it has ignored the failure
            return Exit.FAILED
        return self._how_it_ended(worker, code)

    def _how_it_ended(self, rank: RankProcess, code: int) -> Exit:
        signum = -code if code < 0 else max(0, code - 128)  # a wrapper script adds 128
        if code == 0 or (rank in self._handling and signum in (0, signal.SIGTERM)):
            return Exit.ORDERLY
        if signum == signal.SIGTERM and self._handling:
            return Exit.TERMINATED
        # That is how Python ends after a KeyboardInterrupt, with its files closed as after any exception.
        if isinstance(rank, WatchedRank) and signum == signal.SIGINT:
            return Exit.FAILED
        return Exit.KILLED if 0 < signum < signal.NSIG else Exit.FAILED

    def _has_lost_its_trainer(self, worker: WorkerProcess) -> bool:
        """Whether Python was killed behind this worker's wrapper script, and has not been started again."""
        if worker.watched:  # each of its ranks' ends is noted by itself
            return worker.watched.has_unreported_ends
        probes = self._group.probes
        killed = [
            each
            for each in probes.killed_of(worker.number)
            if worker.process and each.pid != worker.process.pid
        ]
        if not killed or worker in self._handling:
            return False
        if not self._killed.issuperset(killed):
            self._killed.update(killed)
            self._exits.append(Exit.VANISHED)
        return probes.of(worker.number) in killed

    async def _finish(self, teardown: p.TornDown, is_finished: bool) -> None:
        await self._look_soon()
        if teardown.forced or teardown.leftovers or teardown.survivors:
            self._exits.append(Exit.KILLED)
        elif is_finished and self._failed_rank is None:  # what the workers left behind has finished too
            self._exits.append(Exit.ORDERLY)
        await self._look_soon(self._tracker.finish)
        self.close()
        await in_thread(lambda: save_tracker.leave_activity(self._order.key, self._tracker.activity()))

    async def _keep_looking(self) -> None:
        loop = asyncio.get_running_loop()
        fd = self._changes.fd
        has_news = asyncio.Event()
        try:
            while True:
                has_news.clear()
                if fd is not None:
                    loop.add_reader(fd, has_news.set)
                waiting = asyncio.ensure_future(has_news.wait())
                try:
                    await asyncio.wait([waiting], timeout=_LOOK_INTERVAL)
                finally:
                    waiting.cancel()
                    if fd is not None:
                        loop.remove_reader(fd)
                cost = await asyncio.shield(self._look_soon())
                await asyncio.sleep(cost * _PAUSE_PER_CPU_SECOND)
        finally:
            async with self._turn:
                self._changes.close()

    def _look_soon(self, then: Callable[[], None] = lambda: None) -> asyncio.Future[float]:
        task = asyncio.ensure_future(self._look(then))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _look(self, then: Callable[[], None]) -> float:
        """Returns the CPU time that it took."""
        async with self._turn:
            running = self._group.running
            has_lost_any = any([*map(self._has_lost_its_trainer, running)])
            exits, self._exits = self._exits, []
            pids = [worker.process.pid for worker in running if worker.process]
            pids += [
                each.pid for worker in running for each in self._group.probes.processes_of(worker.number)
            ]

            # A rank that has been reaped already, and whose end has not been noticed, counts as dying.
            pids += [
                rank.probe.pid for worker in running if worker.watched for rank in worker.watched.running
            ]

            def is_sound() -> bool:
                return not (has_lost_any or any(map(save_tracker.is_dying, pids)) or self._exits)

            def look() -> float:
                self._tracker.look(self._now(), self._changes.renamed, is_sound, exits)
                self._watch_folders()
                return time.thread_time()

            try:
                cost = await in_thread(look)
            except OSError:  # the launcher's own listing will fail too, and it tells the user
                debuglog.passed_over()
                self._exits += exits
                cost = _LOOK_INTERVAL
            then()
            return cost

    def _watch_folders(self) -> None:
        named = [os.path.normpath(os.path.expanduser(each)) for each in self._order.patterns]
        self._changes.watch_above([*named, *self._tracker.paths])


def _are_peers(rank: WatchedRank, ended: WatchedRank) -> bool:
    is_alike = all(rank.claim[key] == ended.claim[key] for key in ("size", "meeting"))
    return is_alike and rank.seen_at < (ended.ended_at or 0)
