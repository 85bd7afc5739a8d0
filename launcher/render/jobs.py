"""Telling the user which ranks belong to which job, when a watched command runs several at once."""

from collections.abc import Sequence

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.watched_state import WatchedState

_MOST_JOBS = 8


def jobs_at_once(state: AttemptState) -> list[list[int]]:
    """Each job's ranks, under the numbers that the commands show. Empty unless there are several jobs."""
    if not isinstance(state, WatchedState) or len(state.shown) < 2:
        return []
    jobs = []
    first = 0
    for job in state.shown:
        jobs.append(list(range(first, first + job.size)))
        first += job.size
    return jobs


def describe_jobs(jobs: Sequence[Sequence[int]]) -> str:
    """The key to the ranks' numbers. Empty if none is needed."""
    if not jobs:
        return ""
    lines = [f"the ranks of {len(jobs)} separate jobs are numbered one job after the other:"]
    for number, ranks in enumerate(jobs[:_MOST_JOBS], 1):
        line = f"job {number} has {wording.ranks(ranks)}"
        if ranks[0]:
            line += f", which it calls {wording.ranks(range(len(ranks)))}"
        lines.append(line)
    if len(jobs) > _MOST_JOBS:
        lines.append("--json lists the others")
    return "\n  ".join(lines)
