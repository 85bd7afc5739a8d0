"""`--gpus-per-task`: each task is a launch of its own, inside this launcher, with a folder below the sweep's."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from launcher import protocol as p
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.common.waiting import Wakeup
from launcher.diagnosis.events import Assigned, TaskLost
from launcher.errors import EXIT_TIME_LIMIT, LaunchError
from launcher.output.console import STDERR, STDOUT, Console
from launcher.planning.hosts import Host, with_gpus
from launcher.planning.model import Worker
from launcher.record.folder import task_folder
from launcher.supervisor.context import NewRun, RunContext, open_context
from launcher.supervisor.link import Link
from launcher.supervisor.options import Options

if TYPE_CHECKING:
    from launcher.supervisor.attempt import Attempt
    from launcher.supervisor.job import Job

_FOLDER_WAIT = 1.0  # for a task that is to stop
_THE_SWEEPS_OWN = (
    *(
        "tasks",
        "skipped_tasks",
        "gpus_per_task",
        "retries",
        "task_timeout",
        "gpus",
        "gpu_memory",
        "wait_for_gpus",
    ),
    *("name", "words", "config", "sync", "slurm", "on_event", "show_ranks", "master_port", "verbose"),
)


class TaskJobs:
    def __init__(self, context: RunContext, options: Options) -> None:
        self._context = context
        self._options = options
        self._work: dict[int, asyncio.Task[None]] = {}
        self._jobs: dict[int, Job] = {}
        self._stops: dict[int, bool] = {}
        """The tasks that are to stop, and whether in a hurry."""
        self._next_stop = Wakeup()

    def start(self, attempt: "Attempt", link: Link, assigned: Assigned, args: Sequence[str]) -> None:
        self._work[assigned.task] = asyncio.create_task(self._run(attempt, link, assigned, args))
        attempt.on_started()

    def stop(self, attempt: "Attempt", task: int) -> None:
        attempt.note(None, p.Cut(attempt.state.tasks.latest[task].assigned.rank, "stopped"))
        self._stop(task, hurry=False)

    def abandon(self, attempt: "Attempt", ranks: Iterable[int]) -> None:
        """For the tasks of a host that is out."""
        for rank in ranks:
            if not attempt.state.ranks[rank].cut:
                attempt.note(None, p.Cut(rank, "host-lost"))
            self._stop(attempt.state.tasks.running[rank], hurry=False)

    def wind_down(self, hurry: bool) -> bool:
        """Returns whether any is left."""
        for task in self._work:
            self._stop(task, hurry)
        return bool(self._work)

    def _stop(self, task: int, hurry: bool) -> None:
        if task not in self._stops or hurry > self._stops[task]:
            self._stops[task] = hurry
            self._next_stop.wake()
            if task in self._jobs:
                self._jobs[task].interrupt(signal.SIGTERM, "the sweep", hurry)

    async def _run(self, attempt: "Attempt", link: Link, assigned: Assigned, args: Sequence[str]) -> None:
        task, rank = assigned.task, assigned.rank
        try:
            report = await self._launch(attempt, link, assigned, args)
        except LaunchError as error:
            report = {"outcome": "refused", "exit_code": error.exit_code, "summary": str(error), "ranks": []}
        finally:
            was_asked = self._stops.pop(task, None) is not None
            self._jobs.pop(task, None)
            del self._work[task]
        for stream in (STDOUT, STDERR):
            attempt.relay.feed(task, stream, b"")
        if (report["outcome"], report["exit_code"]) == ("stopped", EXIT_TIME_LIMIT):
            attempt.note(link, p.Cut(rank, "timeout"))
        if report["ranks"] and not report["clean"]:
            return attempt.note(link, TaskLost(rank, is_over=False))
        if report["exit_code"]:
            attempt.note(link, p.Raised(rank, {"message": report["summary"], "stack": []}))  # type: ignore[typeddict-item]
        peak = max((each["peak_gpu_memory"] or 0 for each in report["ranks"]), default=0)
        attempt.note(
            link, p.Exited(rank, report["exit_code"], was_asked, "", 0, {"peak_gpu_memory": peak or None})
        )

    async def _launch(
        self, attempt: "Attempt", link: Link, assigned: Assigned, args: Sequence[str]
    ) -> dict[str, Any]:
        from launcher.supervisor.job import Job  # which imports this module

        task, loop = assigned.task, asyncio.get_running_loop()
        host = _host_for(
            link.host, [attempt.state.plan.workers[n] for n in (assigned.rank, *assigned.partners)]
        )

        def write(stream: int, data: bytes) -> None:
            loop.call_soon_threadsafe(attempt.relay.feed, task, stream, data)

        options = self._options_for(link, assigned, args)
        with contextlib.closing(Console(write)) as console:
            context = await self._open_folder(task, lambda: open_context(options, console, loop=loop))
            if context is None:
                return {
                    "outcome": "stopped",
                    "exit_code": 128 + signal.SIGTERM,
                    "summary": "stopped",
                    "ranks": [],
                }
            self._jobs[task] = Job(context, NewRun(context, lambda: [host]))
            if task in self._stops:
                loop.call_soon(self._jobs[task].interrupt, signal.SIGTERM, "the sweep", self._stops[task])
            report = await self._jobs[task].run()
        await asyncio.sleep(0)  # its last lines are on their way to the relay
        return report

    async def _open_folder(self, task: int, open_it: Callable[[], RunContext]) -> RunContext | None:
        """Its disk may hang, and the other tasks must be looked after meanwhile. None if the task is stopped first."""
        opening = asyncio.ensure_future(in_thread(open_it))
        while not (opening.done() or task in self._stops):
            either: list[asyncio.Future[Any]] = [opening, self._next_stop.next()]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([opening], timeout=_FOLDER_WAIT)
        if opening.done():
            return opening.result()
        opening.add_done_callback(_close_unused)
        return None

    def _options_for(self, link: Link, assigned: Assigned, args: Sequence[str]) -> Options:
        options = self._options
        assert options.command
        return options._replace(
            command=options.command._replace(args=(*options.command.args, *args)),
            rules=options.rules._replace(independent=False, nproc_per_node=None),
            env={**options.env, "LAUNCH_TASK": str(assigned.task)},
            run_dir=self._context.recorder.folder.file(task_folder(assigned.task, assigned.tries)),
            workdir=link.hello.workdir,
            time_limit=options.task_timeout,
            is_task=True,
            **{name: Options._field_defaults[name] for name in _THE_SWEEPS_OWN},
            listed=False,
        )


def _close_unused(opening: asyncio.Future[RunContext]) -> None:
    with debuglog.suppress(LaunchError, asyncio.CancelledError):
        opening.result().recorder.close()


def _host_for(host: Host, workers: Sequence[Worker]) -> Host:
    if gpus := [each.gpu for each in workers if each.gpu is not None]:
        return with_gpus(host, gpus)
    return replace(host, gpus=(), slots=len(workers))
