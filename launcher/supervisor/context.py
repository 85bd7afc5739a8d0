"""What a launcher has before it has a supervisor: the run's id, its folder, a voice and the pool of hosts.

Little is imported here, so that the hosts can start their agents while the launcher loads the rest of itself.
"""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from launcher import wording
from launcher.common import debuglog
from launcher.hosts.dialing import pinned
from launcher.hosts.pool import HostPool
from launcher.options.record import Options, RunSpec
from launcher.output.console import Console
from launcher.planning.assign import check_size
from launcher.planning.hosts import Host
from launcher.record.history import HistoryKeeper
from launcher.record.recorder import Recorder
from launcher.supervisor.services.announcer import Announcer
from launcher.supervisor.services.notifier import Notifier

_FIRST_LOGIN = 0.5


class RunContext(NamedTuple):
    spec: RunSpec
    console: Console
    recorder: Recorder
    announcer: Announcer
    pool: HostPool
    notifier: Notifier
    history: HistoryKeeper
    earlier: Sequence[dict[str, Any]] = ()
    """The summaries of the attempts in earlier allocations of a Slurm job."""
    is_reopened: bool = False
    """Whether an earlier launcher's folder was found."""


def open_context(
    options: Options,
    console: Console,
    taken_over: RunSpec | None = None,
    loop: asyncio.AbstractEventLoop | None = None,
) -> RunContext:
    """Makes or reopens the run's folder. `loop` is the run's, for a caller in another thread."""
    spec = taken_over or RunSpec(os.urandom(5).hex(), time.time(), options)
    folder, is_reopened, earlier = options.run_dir, taken_over is not None, []
    job = None if taken_over else options.slurm
    if job and job.restarts and (options.requeue or folder):
        from launcher.supervisor.services import requeued

        if run := requeued.earlier_run(options, job):
            spec, earlier = RunSpec(run.id, run.about["started"], options), requeued.attempts_of(run)
            folder, is_reopened = run.folder.path, True
    loop = loop or asyncio.get_running_loop()

    notifier = Notifier(options.on_event, spec.run_id, lambda text: announcer.say(text, "warning"))

    def warn(text: str) -> None:
        loop.call_soon_threadsafe(console.say, text, "warning")
        loop.call_soon_threadsafe(notifier.tell, "disk", text)

    def show_debug_line(text: str) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(console.say, f"debug: {text}")

    if options.verbose:
        debuglog.show_with(show_debug_line)
    recorder = Recorder(spec.run_id, folder, options.listed, warn, resumes=is_reopened)
    announcer = Announcer(console, recorder)
    pool = HostPool(spec.run_id, spec.options, announcer.say)
    pool.started = spec.started
    pool.when_short = notifier.tell
    pool.began -= earlier[-1]["ended"] if earlier else 0  # the time in the queue does not count
    pool.epoch = job.restarts if job else 0  # so that no agent's number is used again
    if job and job.restarts and job.is_batch:
        announcer.say(*_about_the_requeue(job.restarts, options))
    history = HistoryKeeper(recorder, is_reopened)
    return RunContext(spec, console, recorder, announcer, pool, notifier, history, earlier, is_reopened)


def _about_the_requeue(restarts: int, options: Options) -> tuple[str, str]:
    fact = f"Slurm has requeued this job {wording.count(restarts, 'time')}"
    if options.requeue or options.resume_if:
        return fact, ""
    remedy = "Unless the script finds its checkpoint by itself, pass --requeue and --restart-args."
    return f"{fact}, and the script starts as it did at first\n  {remedy}", "warning"


class NewRun:
    """Reads a new run's hosts, and starts their agents in the background."""

    def __init__(self, context: RunContext, load_hosts: Callable[[], list[Host]]) -> None:
        self.spec = context.spec
        self.hosts: list[Host] = []
        self.spares: list[Host] = []
        self.is_waiting = False
        """For free GPUs."""
        self.on_waiting: Callable[[bool], None] = lambda _: None
        self._pool = context.pool
        self.connecting = asyncio.create_task(self._connect(load_hosts))

    async def under_way(self) -> None:
        """Waits until the first agent is starting, but not for a host that is slow."""
        self.connecting.add_done_callback(lambda _: self._pool.has_reached_a_host.set())
        with debuglog.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._pool.has_reached_a_host.wait(), _FIRST_LOGIN)

    async def _connect(self, load_hosts: Callable[[], list[Host]]) -> None:
        listed = load_hosts()
        # Read once: the working folder may hang or vanish while the job runs.
        self.spec = self.spec._replace(options=pinned(self.spec.options))
        self._pool.options = self.spec.options._replace(exports=None)
        hosts = [host for host in listed if not host.spare]
        check_size(hosts, self.spec.options.rules)
        self.spares = [host for host in listed if host.spare]
        if self.spec.options.gpus is None:
            self.hosts = hosts
            return await self._pool.connect(hosts)
        from launcher.supervisor.prepare.free_gpus import (  # most launches do without
            free_gpus,
            take_over_claims,
        )

        async with free_gpus(self._pool, hosts, self._note_waiting) as self.hosts:
            self._note_waiting(False)
            await self._pool.connect(self.hosts)
            await take_over_claims(self._pool)

    def _note_waiting(self, is_waiting: bool) -> None:
        self.is_waiting = is_waiting
        self.on_waiting(is_waiting)
