"""The jobs that a job id stands for: one, or all the elements of an array."""

import os
import re
import signal
from typing import NamedTuple

from launcher.common import debuglog
from launcher.diagnosis.outcome import shell_code
from launcher.errors import EXIT_UNREACHABLE
from launcher.slurm import controller
from launcher.slurm.job_state import FORGOTTEN, JobState

JOB_NAME = re.compile(r"[1-9][0-9]*(_[0-9]+)?")
_QUEUE_COLUMNS = "JobArrayID:40,State:20,exit_code:10,BatchFlag:5,UserID:15"
# A job that has no exit code may have none printed.
_QUEUE_LINE = re.compile(r"(\S+) +(\S+) +(?:(\d+(?::\d+)?) +)?(\d+) +(\d+) *")
_TERMINATED = ("CANCELLED", "TIMEOUT", "DEADLINE", "PREEMPTED")


class ListedJob(NamedTuple):
    """A job, or one element of an array."""

    name: str
    """As squeue shows it, such as `12` or `12_3`."""
    state: str = FORGOTTEN.state
    script_code: int = 0
    """The exit code of its batch script."""
    is_batch: bool = True

    @property
    def is_over(self) -> bool:
        return JobState(self.state).is_over

    @property
    def may_be_over(self) -> bool:
        """True also in a state that we do not know. If that was the job's last, it tells how the job ended."""
        return self.is_over or not JobState(self.state).is_known

    @property
    def exit_code(self) -> int:
        """For a job that is over. One that was cancelled in the queue has no code of its own."""
        if self.state == "COMPLETED":
            return 0
        if self.state in _TERMINATED:
            return 128 + signal.SIGTERM
        return self.script_code or EXIT_UNREACHABLE


def in_the_queue(name: str) -> list[ListedJob]:
    """This user's, as the controller has them until some minutes after their end. Raises SlurmError."""
    options = ["--noheader", "--array", "--states=all", f"--Format={_QUEUE_COLUMNS}", f"--jobs={name}"]
    # A profile may set these to filter or reshape what squeue shows.
    without = [f"--unset={variable}" for variable in os.environ if variable.startswith("SQUEUE_")]
    try:
        return read_queue(controller.run("env", *without, "squeue", *options), os.getuid())
    except controller.UnknownJob:
        debuglog.passed_over()
        return []


def in_the_accounts(name: str) -> list[ListedJob]:
    """This user's that have ended, if the cluster keeps accounts."""
    options = ["--allocations", "--noheader", "--parsable2", "--format=JobID,State,ExitCode,UID"]
    with debuglog.suppress(controller.SlurmError):
        return read_accounts(controller.run("sacct", *options, f"--jobs={name}"), os.getuid())
    return []


def read_queue(shown: str, user: int) -> list[ListedJob]:
    """From squeue. Raises SlurmError for a line that cannot be read, which must not pass for no job at all."""
    jobs = []
    for line in filter(str.strip, shown.splitlines()):
        if not (found := _QUEUE_LINE.fullmatch(line)):
            raise controller.SlurmError(f"cannot read this line of squeue: {' '.join(line.split())}")
        name, state, status, batch, owner = found.groups(default="0")
        if int(owner) == user:
            jobs.append(ListedJob(name, state, _read_status(status), is_batch=batch != "0"))
    return jobs


def _read_status(status: str) -> int:
    """Newer releases print CODE:SIGNAL, and older ones a status as `wait` gives it."""
    code, colon, signum = status.partition(":")
    if colon:
        return _as_in_a_shell(int(code), int(signum))
    return _as_in_a_shell(int(status) >> 8 & 0xFF, int(status) & 0x7F)


def read_accounts(shown: str, user: int) -> list[ListedJob]:
    """From sacct, whose states may go on as in `CANCELLED by 1000`."""
    jobs = []
    for name, state, code, signum, owner in re.findall(
        r"(?m)^(\S+?)\|(\w+)[^|]*\|(\d+):(\d+)\|(\d+)$", shown
    ):
        job = ListedJob(name, state, _as_in_a_shell(int(code), int(signum)))
        if int(owner) == user and job.may_be_over:
            jobs.append(job)
    return jobs


def _as_in_a_shell(code: int, signum: int) -> int:
    return shell_code(-signum or code)
