"""How a run, or one attempt of it, ended."""

from typing import NamedTuple


class Verdict(NamedTuple):
    outcome: str
    exit_code: int
    summary: str
    culprits: tuple[int, ...] = ()
    traceback: str = ""
    signature: str = ""
    """Equal for two attempts that failed with the same error."""


def shell_code(code: int) -> int:
    """A process's exit code as a shell shows it, where Python has the signal's number negated."""
    return 128 - code if code < 0 else code
