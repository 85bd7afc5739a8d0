"""What was decided about the end of a run, or of one attempt. `render/` has the words for it."""

import enum
from dataclasses import dataclass

from launcher.diagnosis.grounds import Grounds
from launcher.results.causes import Cause, Outcome, outcome_of


class Remedy(enum.Enum):
    """Something that the user can do about a verdict."""

    MAKE_THE_SAME_CALLS = enum.auto()
    END_WITH_A_BARRIER = enum.auto()
    RETRY_THE_TASKS = enum.auto()
    USE_SURVIVE = enum.auto()
    ATTACH = enum.auto()
    USE_REQUEUE = enum.auto()


@dataclass(frozen=True)
class Verdict:
    """How a run or an attempt ended, why, and which ranks are to blame."""

    cause: Cause
    exit_code: int
    grounds: Grounds | None = None
    """None if the verdict does not come from an attempt's events."""
    culprits: tuple[int, ...] = ()
    remedies: tuple[Remedy, ...] = ()
    traceback: str = ""
    signature: str = ""
    """Equal for two attempts that failed with the same error."""
    missing_modules: frozenset[str] = frozenset()
    """The modules that could not be imported, if that is the error."""

    ranks_code: int | None = None
    """That with which the failed rank exited. A watched command may have another of its own."""

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.cause)
