"""The workload of `--independent` and `--each`."""

from collections.abc import Container

from launcher import protocol as p
from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Assigned
from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.tasks import assignments
from launcher.diagnosis.watch import Watch
from launcher.hosts.pool import HostPool
from launcher.record.folder import rank_log, task_log
from launcher.record.retries import ORIGIN_FILE, ORIGIN_VARIABLE
from launcher.record.runs import open_run
from launcher.render.frames import short
from launcher.render.tasks import error_of
from launcher.supervisor.context import RunContext
from launcher.supervisor.journal import Journal
from launcher.supervisor.owner import RunOwner
from launcher.supervisor.workloads.losses import Losses
from launcher.supervisor.workloads.starts import StartBuilder
from launcher.supervisor.workloads.task_jobs import FeedOutput, TaskJobs
from launcher.supervisor.workloads.vacancies import Vacancies

_LONGEST_SILENCE = 3.0


class TaskQueue:
    """Hands tasks to idle workers until none is left."""

    fails_as_one = False
    output_is_by_rank = False
    objection_to_profiling = (
        "only the ranks of a group can be profiled, and these are independent tasks\n  Launch one by itself."
    )

    def __init__(
        self,
        context: RunContext,
        pool: HostPool,
        journal: Journal,
        starts: StartBuilder,
        owner: RunOwner,
        feed_output: FeedOutput,
    ) -> None:
        options = context.env.options
        self.tasks = journal.state.settings.tasks
        self.sources = len(self.tasks)
        self._context = context
        self._options = options
        self._journal = journal
        self._starts = starts
        self._losses = Losses(context.env, journal)
        self._vacancies: Vacancies | None = None
        if options.takes_gpus_as_they_free_up:
            self._vacancies = Vacancies(context.env, pool, journal, owner)
        self._jobs: TaskJobs | None = None
        if options.gpus_per_task > 1:
            self._jobs = TaskJobs(context, journal, owner, feed_output)
        self._is_exhausted = False
        self._told_idle: dict[int, int] = {}
        self._withdrawn_earlier = _withdrawals_on_record(context)
        self._withdrawals_sent: set[int] = set()
        if origin := options.env.get(ORIGIN_VARIABLE):
            context.recorder.document(ORIGIN_FILE, {"retry_of": origin})

    def watch(self, told: set[BlindSpot]) -> Watch:
        return Watch(self._journal.state)

    def advance(self, unstarted: Container[int]) -> None:
        state = self._journal.state
        self._spread_withdrawals()
        self._losses.check(agents_may_finish=self._is_exhausted, jobs=self._jobs)
        self._warn_of_idle_tasks(state)
        barred = self._vacancies.barred() if self._vacancies else set()
        for link in self._journal.links:
            if link.index in state.out or link.is_leaving or link.silence > _LONGEST_SILENCE:
                barred.update(state.plan.workers_on(link.index))
        for each in assignments(state, barred, self._options.gpus_per_task):
            self._start(each)
        if not (state.tasks.may_start_more or self._is_exhausted or self._jobs):
            self._is_exhausted = True
            for link in self._journal.links:
                link.send(p.NoMoreTasks())

    def stop_task(self, task: int) -> str:
        book = self._journal.state.tasks
        if task >= len(self.tasks):
            return f"this run has no task {task}\n  Its tasks are 0-{len(self.tasks) - 1}."
        is_running = task in book.running.values()
        if not (is_running or book.is_waiting(task)):
            return f"task {task} has ended already\n  See `launch report`."
        self._journal.note(None, p.Withdrawn(task))
        self._spread_withdrawals()
        if is_running and self._jobs:
            self._jobs.stop(task)
        return ""

    def forward(self, signum: int) -> None:
        if self._jobs:
            self._jobs.forward(signum)

    def wind_down(self, hurry: bool) -> bool:
        if self._vacancies:
            self._vacancies.close()
        return bool(self._jobs and self._jobs.wind_down(hurry))

    def logs_of(self, source: int) -> list[str]:
        own = [task_log(source)] if self._options.tasks else []
        return [rank_log(self._journal.state.tasks.latest[source].assigned.worker), *own]

    def _spread_withdrawals(self) -> None:
        """Tells every host of each stopped task, also of those that an earlier launcher may not have got through."""
        withdrawn = self._journal.state.tasks.withdrawn
        for task in sorted(self._withdrawn_earlier - withdrawn):
            self._journal.note(None, p.Withdrawn(task))
        for task in sorted(withdrawn - self._withdrawals_sent):
            self._withdrawals_sent.add(task)
            for link in self._journal.links:
                link.send(p.EndTask(task))

    def _start(self, assigned: Assigned) -> None:
        state = self._journal.state
        task = assigned.task
        link = self._journal.links[state.plan.workers[assigned.worker].host_index]
        args = self.tasks[task]
        if assigned.tries:
            args = [*args, *self._options.restart_args]
            last = state.tasks.latest[task]
            why = wording.clip(error_of(last) or f"exit code {last.facts.exit_code}", 200)
            again = f"retry {assigned.tries} of {state.tasks.retries}, on {link.host.label}"
            self._context.env.say(f"task {task} failed: {why}\n  {again}", "warning")
        self._journal.note(link, assigned)
        if self._jobs:
            self._jobs.start(link, assigned, args)
        else:
            link.send(self._starts.for_task(link, assigned, args))

    def _warn_of_idle_tasks(self, state: AttemptState) -> None:
        """Once for a task. A host may not have said yet that the idle one has ended."""
        idle = [(heard, *each) for heard, ranks in state.idle.values() for each in ranks.items()]
        for heard, rank, seconds in idle:
            worker = state.roster.worker_of(rank)
            task = state.tasks.running.get(worker.number)
            is_hung = (
                self._options.stall_warning <= seconds <= heard - (state.process_of(rank).started or heard)
            )
            if task is None or not is_hung or self._told_idle.get(rank) == task:
                continue
            self._told_idle[rank] = task
            at = state.ranks[rank].figures.at
            where = f", in {short(at)}" if at else ""
            text = (
                f"task {task} on {worker.host} has shown no sign of work"
                f" for {wording.duration(seconds)}{where}\n"
                f"  To end it: launch stop {self._context.env.run_id} --task {task}"
            )
            self._context.env.say(text, "warning")
            self._context.notifier.tell("stall", text, [rank])


def _withdrawals_on_record(context: RunContext) -> set[int]:
    """The stopped tasks in an earlier launcher's journal. If it was cut off at the time, no host has heard of them."""
    run = open_run(context.recorder.folder.path) if context.is_reopened else None
    if run is None:
        return set()
    return {event.what.task for event in run.events() if isinstance(event.what, p.Withdrawn)}
