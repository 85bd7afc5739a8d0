"""The exit codes of workers and tasks, as reports give them."""

from launcher.errors import EXIT_STALLED, EXIT_UNREACHABLE

CUT_CODES = {"timeout": EXIT_STALLED, "host-lost": EXIT_UNREACHABLE}
"""What stands for the exit code of a task that failed without ending by itself."""


def shell_code(code: int) -> int:
    """A process's exit code as a shell shows it, where Python has the signal's number negated."""
    return 128 - code if code < 0 else code
