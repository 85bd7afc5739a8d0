"""What every part of one launcher's work on a run shares."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from launcher.common.timing import RunningClock
from launcher.options.record import Options

Say = Callable[[str, str], None]
"""Tells the user something. It takes the text, and a level: "", "warning" or "error"."""


@dataclass(frozen=True)
class RunEnv:
    """A run's id, options, clock and voice. Whatever needs one of them gets this in its constructor."""

    run_id: str
    options: Options
    say: Say
    clock: RunningClock
    started: float
    """The Unix time at which the run was launched, as run.json has it."""
    began: float
    """The same moment by `clock.real`, but later by any time that Slurm has kept the run in its queue."""

    @staticmethod
    def for_a_look(purpose: str, options: Options, say: Say) -> "RunEnv":
        """For a command that only asks the hosts, such as `launch check`. It gets an id, and no folder."""
        clock = RunningClock()
        return RunEnv(f"{purpose}-{os.urandom(4).hex()}", options, say, clock, time.time(), clock.real())

    @property
    def elapsed(self) -> float:
        """Real seconds since the run began."""
        return self.clock.real() - self.began
