"""The kinds of work that a run can do, and what each means for the steps before its workers start.

`Options.workload_kind` chooses one. Once the workers run, a `Workload` and an `AttemptState` hold the differences.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from launcher.planning.model import Plan


class OutputSources(NamedTuple):
    """What the numbers in the output's tags and in --show-ranks count, and how many of those there are."""

    noun: Literal["rank", "task", "host"]
    number: int


class WorkloadKind:
    """What planning, the preparation and a takeover need to know about a run's work."""

    workers_communicate: bool
    """Whether they join one process group, and so need devices and a network that work together."""
    isolates_workers: bool
    """Whether each worker sees only its own GPU, and is a node of its own."""
    takeover_needs_every_agent: bool
    """Whether a new launcher might start something a second time unless every host tells what it was given."""
    takes_gpus_as_they_free_up = False
    """Whether the run can begin while some of its GPUs are busy."""
    ranks_are_learnt = False
    """Whether each host runs one command, below which the ranks are found as they appear."""

    def tasks(self, plan: Plan) -> list[list[str]]:
        """Returns each task's arguments."""
        return []

    def output_sources(self, plan: Plan) -> OutputSources:
        return OutputSources("rank", plan.world_size)


class OneGroup(WorkloadKind):
    """A plain launch: every worker is a rank of the same job."""

    workers_communicate = True
    isolates_workers = False
    takeover_needs_every_agent = False


class Watching(OneGroup):
    """`launch watch`: each host runs one command, which starts the ranks on that host's devices."""

    ranks_are_learnt = True

    def output_sources(self, plan: Plan) -> OutputSources:
        return OutputSources("host", len(plan.hosts))


class IndependentTasks(WorkloadKind):
    """`--independent`: each worker runs the script once, by itself."""

    workers_communicate = False
    isolates_workers = True
    takeover_needs_every_agent = True

    def tasks(self, plan: Plan) -> list[list[str]]:
        return [[] for _ in plan.workers]


@dataclass
class Sweep(IndependentTasks):
    """`--each`: there is a task for each line of arguments, and the tasks wait for a free worker."""

    arguments: tuple[tuple[str, ...], ...]

    takes_gpus_as_they_free_up = True

    def tasks(self, plan: Plan) -> list[list[str]]:
        return [list(args) for args in self.arguments]

    def output_sources(self, plan: Plan) -> OutputSources:
        return OutputSources("task", len(self.arguments))
