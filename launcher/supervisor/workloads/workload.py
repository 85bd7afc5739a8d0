"""What a supervisor asks of the work that a run does, whichever kind that is."""

from collections.abc import Container
from typing import Protocol

from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.watch import Watch


class Workload(Protocol):
    """Turns one attempt's state into orders for its hosts. There are two: `Group` and `TaskQueue`."""

    sources: int
    """How many sources of output there are: workers, or tasks."""
    fails_as_one: bool
    """Whether one worker's failure is everyone's. If so, a host that has finished has succeeded."""
    objection_to_profiling: str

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
