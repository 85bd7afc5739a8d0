"""Slurm's commands. Each call blocks, for a limited time."""

import functools
import re
import shutil
import subprocess
import time

from launcher.common import debuglog
from launcher.slurm.job_state import FORGOTTEN, JobState, read_job_state

_USUAL_KILL_WAIT = 30.0
_ANSWER_KEPT = 5.0  # so that `launch wait` is no burden on the controller

_answers: dict[str, tuple[float, JobState | None]] = {}


class SlurmError(Exception):
    """One of Slurm's commands failed, or gave no answer."""


class UnknownJob(SlurmError):
    """The controller has no such job, or has forgotten it."""


def run(*argv: str, timeout: float = 15.0) -> str:
    """Returns the command's output. It ignores the SIGTERM that Slurm sends to all of a job that it ends."""
    try:
        guarded = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh", *argv]
        done = subprocess.run(
            guarded,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} gave no answer in {timeout:g} s") from None
    except OSError as error:
        raise SlurmError(str(error)) from None
    if done.returncode and "Invalid job id" in done.stderr:
        raise UnknownJob(done.stderr.strip())
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{argv[0]} ended with status {done.returncode}")
    return done.stdout


def state_of(job: str) -> JobState | None:
    """None if Slurm cannot say."""
    try:
        return read_job_state(run("scontrol", "show", "job", job), job)
    except UnknownJob:
        debuglog.passed_over()
        return _from_the_accounts(job)
    except SlurmError:
        debuglog.passed_over()
        return None


def recent_state_of(job: str) -> JobState | None:
    if job not in _answers or time.monotonic() > _answers[job][0] + _ANSWER_KEPT:
        state = state_of(job)
        _answers[job] = time.monotonic(), state
    return _answers[job][1]


def is_in_reach(cluster: str | None) -> bool:
    """Whether this machine's Slurm is that cluster's. Clusters may share a home, but each has its own job ids."""
    return bool(shutil.which("scontrol") and (own := _setting("ClusterName"))) and cluster in (None, own)


def kill_wait() -> float:
    """The seconds from Slurm's SIGTERM to its SIGKILL."""
    seconds = _setting("KillWait")
    if seconds.isdecimal():
        return float(seconds)
    return _USUAL_KILL_WAIT


def _setting(name: str) -> str:
    found = re.search(rf"(?m)^{name} *= *(\S+)", _configuration())
    if found:
        return found[1]
    return ""


@functools.cache
def _configuration() -> str:
    with debuglog.suppress(SlurmError):
        return run("scontrol", "show", "config")
    return ""


def _from_the_accounts(job: str) -> JobState:
    with debuglog.suppress(SlurmError, IndexError):
        state = JobState(run("sacct", "--allocations", "-nP", "--format=State", f"--jobs={job}").split()[0])
        if state.is_over:
            return state
        return FORGOTTEN
    return FORGOTTEN
