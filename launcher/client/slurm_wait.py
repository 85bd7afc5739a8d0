"""Waiting for a Slurm job or array, from the queue to the end of all its runs."""

import os
import time

from launcher import wording
from launcher.client.handle import RunHandle
from launcher.errors import Refused, Unreachable
from launcher.hosts.env import Say
from launcher.record.runs import Run, all_runs, open_run
from launcher.results.report import exit_code_of
from launcher.slurm import controller, listing
from launcher.slurm.job_state import FORGOTTEN, JobState
from launcher.slurm.listing import ListedJob
from launcher.spec.slurm import read_job

_FIRST_PAUSE = 0.25
_LONGEST_PAUSE = 5.0
_CONTROLLER_PATIENCE = 600.0
_MOST_NAMED = 10


def wait(name: str, say: Say) -> int | None:
    """Returns the exit code; None if `name` is to be taken for one run."""
    if not listing.JOB_NAME.fullmatch(name) or _is_this_job(name) or _names_a_run(name):
        return None
    if not controller.is_in_reach(None):
        return _wait_without_slurm(name)
    jobs = _await_jobs(name, say)
    if not all(job.is_batch for job in jobs):
        return None
    jobs = _with_forgotten_ones(name, jobs)
    if not jobs:
        return None
    runs: dict[str | None, list[Run]] = {}
    for run in all_runs():
        if run.is_known_to_slurm:
            runs.setdefault(run.slurm_name, []).append(run)
    codes = {job.name: _conclude(job, runs.get(job.name, []), say, is_alone=len(jobs) == 1) for job in jobs}
    if failed := [job for job, code in codes.items() if code]:
        if len(jobs) > 1:
            which = wording.some(failed, _MOST_NAMED)
            say(f"{len(failed)} of the {len(jobs)} elements of array {name} failed: {which}", "error")
        return codes[failed[0]]
    if not runs.keys() & codes.keys():
        raise Refused(f"Slurm job {name} has ended, and no run of it is on record\n  See the job's output.")
    return 0


def _is_this_job(name: str) -> bool:
    """A batch script that waited for its own end would wait for ever."""
    job = read_job(os.environ)
    return job is not None and name in (job.id, job.array_id)


def _names_a_run(name: str) -> bool:
    """Whether the number is a run's folder, name or whole id, and no recorded job's."""
    if open_run(name):
        return True
    runs = all_runs()
    if any(run.is_in_slurm_job(name) for run in runs):
        return False
    return any(name in (run.id, run.about.name) for run in runs)


def _wait_without_slurm(name: str) -> int | None:
    if any(run.slurm_array == name for run in all_runs()):
        raise Unreachable(
            f"only Slurm knows all the elements of array {name}, and it cannot be asked from here\n"
            f"  Wait on its login node, or name one element, as in {name}_0."
        )
    return None


def _await_jobs(name: str, say: Say) -> list[ListedJob]:
    """Returns the jobs once they are over. They are noted all along, since Slurm forgets those that end early."""
    seen: dict[str, ListedJob] = {}
    told: set[str] = set()
    pause = _FIRST_PAUSE
    while True:
        listed = [job for job in _ask_patiently(name, say) if not _is_this_job(job.name)]
        seen = {job.name: job if job.may_be_over else ListedJob(job.name) for job in seen.values()}
        seen |= {job.name: job for job in listed}
        awaited = [job for job in listed if _is_awaited(job)]
        if not awaited:
            return list(seen.values())
        if (remark := _remark_on(awaited)) and remark not in told:
            told.add(remark)
            say(f"Slurm job {name} {remark}", "")
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 1.2)


def _remark_on(awaited: list[ListedJob]) -> str:
    states = [JobState(job.state) for job in awaited]
    if unknown := [each.state for each in states if not each.is_known]:
        return (
            f"is {unknown[0]}, a state that this launcher does not know; waiting until Slurm ends or drops it"
        )
    if all(each.is_waiting for each in states):
        return "is waiting in the queue"
    return ""


def _is_awaited(job: ListedJob) -> bool:
    """A batch script may launch again. An interactive job outlasts its run, so only that run's start is awaited."""
    if job.is_over:
        return False
    return job.is_batch or not any(run.is_in_slurm_job(job.name) for run in all_runs())


def _ask_patiently(name: str, say: Say) -> list[ListedJob]:
    """Jobs go on while their controller is restarted, and so does the wait."""
    deadline = time.monotonic() + _CONTROLLER_PATIENCE
    has_warned = False
    while True:
        try:
            return listing.in_the_queue(name)
        except controller.SlurmError as error:
            problem = f"cannot ask Slurm about job {name}: {error}"
        if time.monotonic() > deadline:
            raise Unreachable(f"{problem}\n  Try again when `squeue` works.")
        if not has_warned:
            has_warned = True
            say(f"{problem}\n  Trying for {wording.duration(_CONTROLLER_PATIENCE)}.", "warning")
        time.sleep(_LONGEST_PAUSE)


def _with_forgotten_ones(name: str, seen: list[ListedJob]) -> list[ListedJob]:
    """Adds those that only the runs' folders or Slurm's accounts remember. The order is the array's."""
    recorded = [run for run in all_runs() if run.is_in_slurm_job(name) and run.is_known_to_slurm]
    if not (seen or recorded) and any(run.id.startswith(name) for run in all_runs()):
        return []  # the number means that run, whatever job once had it
    jobs = {job.name: job for job in seen}
    for run in recorded:
        jobs.setdefault(str(run.slurm_name), ListedJob(str(run.slurm_name)))
    for job in listing.in_the_accounts(name):
        if job.name not in jobs or jobs[job.name].state == FORGOTTEN.state:
            jobs[job.name] = job
    others = [job for job in jobs.values() if not _is_this_job(job.name)]
    return sorted(others, key=lambda job: (len(job.name), job.name))


def _conclude(job: ListedJob, runs: list[Run], say: Say, is_alone: bool) -> int:
    """Says how a job that is over has fared. Returns the code of its first run that failed, or else Slurm's."""
    codes = []
    latest_allocation = max((run.slurm_restarts for run in runs), default=0)
    for run in runs:
        if run.slurm_restarts < latest_allocation:  # a requeue has made the script start anew
            continue
        handle = RunHandle(run, say)
        report = handle.wait()
        codes.append(exit_code_of(report))
        if not is_alone:
            report = report | {"summary": f"{job.name}: {report['summary']}"}
        handle.say_closing_words(report)
    if any(codes):
        return next(filter(None, codes))
    if job.state == FORGOTTEN.state and runs:
        return 0
    if job.state == "PREEMPTED" and runs and _was_preempted_only_earlier(runs[-1]):
        return 0
    if job.exit_code:
        say(f"Slurm job {job.name} {_describe(job)}\n  See the job's output.", "error")
    return job.exit_code


def _was_preempted_only_earlier(run: Run) -> bool:
    """Slurm 26.05 ends a job as PREEMPTED if it was ever requeued within its GraceTime, however it fared later."""
    state = controller.state_of(str(run.slurm_job))
    if state is None or state.is_preempted:
        return False
    return state.restarts > 0 and state.restarts == run.slurm_restarts


def _describe(job: ListedJob) -> str:
    if job.state == FORGOTTEN.state:
        return "has left the queue without a run, as when it is cancelled there"
    if job.state == "FAILED":
        return f"failed with exit code {job.exit_code}, which no recorded run explains"
    return f"has ended as {job.state}"
