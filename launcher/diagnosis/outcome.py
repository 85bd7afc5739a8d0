"""How a run, or one attempt of it, ended."""

from typing import NamedTuple

from launcher.errors import EXIT_STALLED, EXIT_UNREACHABLE
from launcher.results.causes import Outcome

CUT_CODES = {"timeout": EXIT_STALLED, "host-lost": EXIT_UNREACHABLE}
"""What stands for the exit code of a task that failed without ending by itself."""


class Verdict(NamedTuple):
    outcome: Outcome
    exit_code: int
    summary: str
    culprits: tuple[int, ...] = ()
    traceback: str = ""
    signature: str = ""
    """Equal for two attempts that failed with the same error."""


def shell_code(code: int) -> int:
    """A process's exit code as a shell shows it, where Python has the signal's number negated."""
    return 128 - code if code < 0 else code
