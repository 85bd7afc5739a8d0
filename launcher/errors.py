"""Errors that are meant for the user, and the exit codes that go with them."""

from typing import Any

EXIT_REFUSED = 2
EXIT_UNREACHABLE = 69
EXIT_TAKEN_OVER = 75
EXIT_REQUEUED = 75
EXIT_STALLED = 124
EXIT_TIME_LIMIT = 124


class LaunchError(Exception):
    """A problem that is shown as it stands, without a traceback."""

    exit_code = 1


class Refused(LaunchError):
    """Bad usage, a bad file, an impossible plan or a failed check. Nothing was started."""

    exit_code = EXIT_REFUSED


class Unreachable(LaunchError):
    """A host could not be reached, or was lost."""

    exit_code = EXIT_UNREACHABLE


class HostError(Exception):
    """Why one host cannot take part."""

    def __init__(self, problem: str, remedy: str, *, reached: bool = False, transient: bool = False) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy
        self.reached = reached
        """The connection worked; the fault is in what the host has."""
        self.transient = transient
        """sshd dropped us before the login, as it does at random under MaxStartups."""


class RunFailed(LaunchError):
    """A run that was started from Python did not succeed. Its text is the verdict."""

    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(report)
        self.report = report
        self.exit_code: int = report["exit_code"]
        self.outcome: str = report["outcome"]
        self.verdict: str = report["summary"]
        self.culprits: list[int] = report["culprits"]
        self.traceback: str = report["traceback"]

    def __str__(self) -> str:
        return self.verdict
