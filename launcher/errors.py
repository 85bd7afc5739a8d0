"""Errors that are meant for the user, and the exit codes that go with them."""

from typing import Literal

from launcher.results.causes import Cause, Outcome
from launcher.results.report import Report, exit_code_of

EXIT_REFUSED = 2
EXIT_UNREACHABLE = 69
EXIT_TAKEN_OVER = 75
EXIT_REQUEUED = 75
EXIT_STALLED = 124
EXIT_TIME_LIMIT = 124

ErrorCause = Literal[Cause, "no-such-run"]
"""A run's causes, and those of errors that never end a run. Add one when code must tell an error from others."""

_INDENT = "\n  "


class LaunchError(Exception):
    """A problem that is shown as it stands, without a traceback. Its remedies follow it, each on a line.

    A message that is given as one text follows the same layout: its last indented line is the remedy.
    """

    exit_code = 1
    cause: ErrorCause = "failed"

    def __init__(self, problem: str, *remedies: str, cause: ErrorCause | None = None) -> None:
        super().__init__(_INDENT.join([problem, *remedies]))
        if not remedies and _INDENT in problem:
            problem, remedy = problem.rsplit(_INDENT, 1)
            remedies = (remedy,)
        self.problem = problem
        self.remedies = remedies
        if cause:
            self.cause = cause


class Refused(LaunchError):
    """Bad usage, a bad file, an impossible plan or a failed check. Nothing was started."""

    exit_code = EXIT_REFUSED
    cause: ErrorCause = "refused"


class Unreachable(LaunchError):
    """A host could not be reached, or was lost."""

    exit_code = EXIT_UNREACHABLE
    cause: ErrorCause = "unreachable"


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

    def __init__(self, report: Report) -> None:
        super().__init__(report["summary"], cause=report["cause"])
        self.args = (report,)  # from which pickle makes the error again
        # A verdict's further lines are evidence as well as advice, so none is split off.
        self.problem = report["summary"]
        self.remedies = ()
        self.report = report
        self.exit_code = exit_code_of(report)
        self.outcome: Outcome = report["outcome"]
        self.verdict = report["summary"]
        self.culprits = report["culprits"]
        self.traceback = report["traceback"]

    def __str__(self) -> str:
        return self.verdict
