"""The two kinds of work that a run can be: one group of ranks, or a queue of independent tasks."""

from collections.abc import Container
from typing import TYPE_CHECKING, Protocol

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.watch import Watch
from launcher.diagnosis.watchdog import Watchdog
from launcher.options.record import Options
from launcher.planning.model import Plan
from launcher.record.folder import rank_log
from launcher.supervisor.context import RunContext
from launcher.supervisor.workloads.starts import StartBuilder

if TYPE_CHECKING:
    from launcher.supervisor.attempt import Attempt


class Workload(Protocol):
    tasks: list[list[str]]
    """Each task's arguments; none for a group."""
    sources: int
    """How many sources of output there are: ranks, or tasks."""
    fails_as_one: bool
    """Whether one worker's failure is everyone's. If so, a host that has finished has succeeded."""
    objection_to_profiling: str

    def watch(self, state: AttemptState, told: set[BlindSpot]) -> Watch:
        """What looks out for trouble while the workers run."""

    def advance(self, attempt: "Attempt", unstarted: Container[int]) -> None:
        """Starts what can be started now. `unstarted` holds the hosts that have had no `Start` in this attempt."""

    def stop_task(self, attempt: "Attempt", task: int) -> str:
        """Returns a refusal, or nothing."""

    def forward(self, signum: int) -> None:
        """Passes a signal on to what does not run below the attempt's agents."""

    def wind_down(self, attempt: "Attempt") -> bool:
        """Stops what does not run below the attempt's agents. Returns whether any of that is left."""

    def logs_of(self, state: AttemptState, source: int) -> list[str]: ...


def tasks_of(options: Options, plan: Plan) -> list[list[str]]:
    """Each task's arguments: those of --each, or none for each worker with --independent."""
    if options.tasks:
        return [list(args) for args in options.tasks]
    if options.rules.independent:
        return [[] for _ in plan.workers]
    return []


def workload_for(context: RunContext, options: Options, plan: Plan, starts: StartBuilder) -> Workload:
    if not options.rules.independent:
        return Group(plan, starts)
    from launcher.supervisor.workloads.queue import TaskQueue  # most launches do without

    return TaskQueue(context, options, plan, starts)


class Group:
    fails_as_one = True
    objection_to_profiling = ""

    def __init__(self, plan: Plan, starts: StartBuilder) -> None:
        self.tasks: list[list[str]] = []
        self.sources = plan.world_size
        self._starts = starts

    def watch(self, state: AttemptState, told: set[BlindSpot]) -> Watch:
        return Watchdog(state, told)

    def advance(self, attempt: "Attempt", unstarted: Container[int]) -> None:
        for link in attempt.links if unstarted else ():
            if link.index in unstarted:
                link.send(self._starts.for_group(link))

    def stop_task(self, attempt: "Attempt", task: int) -> str:
        return "this run is one group, and has no tasks\n  Leave --task out."

    def forward(self, signum: int) -> None:
        """Every rank runs below an agent, so there is nobody else to tell."""

    def wind_down(self, attempt: "Attempt") -> bool:
        return False

    def logs_of(self, state: AttemptState, source: int) -> list[str]:
        return [rank_log(source)]
