"""What a supervisor asks of the work that a run does, whichever kind that is."""

from collections.abc import Container
from typing import Protocol

from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.watch import Watch


class Workload(Protocol):
    """Turns one attempt's state into orders for its hosts. `factory.py` has the three kinds."""

    sources: int
    """How many sources of output there are: workers, or tasks."""
    fails_as_one: bool
    """Whether one worker's failure is everyone's. If so, a host that has finished has succeeded."""
    output_is_by_rank: bool
    """Whether each source is one rank of a group, whose tracebacks can be compared with its peers'."""

    @property
    def objection_to_profiling(self) -> str:
        """Empty if there is none."""

    def watch(self, told: set[BlindSpot]) -> Watch:
        """Makes what looks out for trouble while the workers run."""

    def advance(self, unstarted: Container[int]) -> None:
        """Starts what can be started now. `unstarted` holds the hosts that have had no `Start` in this attempt."""

    def stop_task(self, task: int) -> str:
        """Returns a refusal, or nothing."""

    def forward(self, signum: int) -> None:
        """Passes a signal on to what does not run below the attempt's agents."""

    def wind_down(self, hurry: bool) -> bool:
        """Stops what does not run below the attempt's agents. Returns whether any of that is left."""

    def logs_of(self, source: int) -> list[str]:
        """The files to which that worker's or task's output goes."""
