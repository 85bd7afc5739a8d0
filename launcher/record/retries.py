"""A sweep together with the runs that `launch retry` has made of it, and what they have left to do.

A retry names the first sweep in its folder, also if it is the retry of a retry. What is left to do is read from all
of them, and does not depend on their order.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from launcher.common import debuglog
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Began
from launcher.diagnosis.workload_states import state_for
from launcher.planning.model import Plan
from launcher.record.folder import private
from launcher.record.runs import Run, all_runs
from launcher.render.tasks import has_failed, task_reports
from launcher.results.report import TaskReport

ORIGIN_VARIABLE = "LAUNCH_RETRY_OF"
"""Gives a retry, and its tasks, the first sweep's id."""
ORIGIN_FILE = "launch-retry.json"
_SETTLED_FILE = "launch-settled-tasks.txt"

Task = TaskReport
"""An entry of a report's `tasks`."""


class Backlog(NamedTuple):
    """The tasks that have neither succeeded nor been stopped by the user, in any of the runs."""

    arguments: dict[int, list[str]]
    """By the task's number."""
    uncertain: list[tuple[Run, list[Task]]]
    """The runs in which some of them may still be running."""


def origin_of(run: Run) -> str:
    """The id of the first sweep, which is the run's own unless it is a retry."""
    return str((run.folder.read(ORIGIN_FILE) or {}).get("retry_of", run.id))


def retries_of(origin: str) -> list[Run]:
    """The listed retries of that sweep."""
    return [run for run in all_runs() if run.about.tasks and run.id != origin == origin_of(run)]


def family_of(run: Run) -> list[Run]:
    """The first sweep, unless it has been removed, and all of its retries."""
    origin = origin_of(run)
    return [*(each for each in all_runs() if each.id == origin), *retries_of(origin)]


def backlog_of(family: list[Run]) -> Backlog:
    accounts = [(run, list(_accounts(run))) for run in family]
    everything = [task for _, tasks in accounts for task in tasks]
    settled = {task["task"] for task in everything if _is_settled(task)}
    settled = settled.union(*map(_noted_as_settled, family))
    arguments = {task["task"]: task["args"] for task in everything if task["task"] not in settled}
    uncertain = []
    for run, tasks in accounts:
        latest_tries = {task["task"]: task for task in sorted(tasks, key=lambda task: task["tries"])}
        running = [
            task for task in latest_tries.values() if task["may_still_run"] and task["task"] in arguments
        ]
        if running and run.needs_cleanup:
            uncertain.append((run, running))
    return Backlog(dict(sorted(arguments.items())), uncertain)


def note_settled(family: list[Run]) -> None:
    """Notes in each run's folder what the others have settled, which is then known even if they are removed."""
    own = {run.id: {task["task"] for task in run.report()["tasks"] if _is_settled(task)} for run in family}
    settled = set().union(*own.values())
    for run in family:
        if news := settled - own[run.id] - _noted_as_settled(run):
            with (
                debuglog.suppress(OSError),
                open(run.folder.file(_SETTLED_FILE), "a", opener=private) as file,
            ):
                file.writelines(f"task {number} is settled\n" for number in sorted(news))


def _noted_as_settled(run: Run) -> set[int]:
    """A line that a full disk has cut short is passed over."""
    with debuglog.suppress(OSError), open(run.folder.file(_SETTLED_FILE), "rb") as file:
        return set(map(int, re.findall(rb"task (\d+) is settled", file.read())))
    return set()


def _is_settled(task: Task) -> bool:
    """Whether the task has succeeded, or the user has stopped it."""
    if has_failed(task):
        return False
    has_succeeded = task["exit_code"] == 0 and not task["stopped"]
    return has_succeeded or task["ended_by"] == "stopped"


def _accounts(run: Run) -> Iterator[Task]:
    """What each of the run's launchers knew of the tasks, the last one's last.

    A launcher that takes a run over knows nothing of the tasks on a host that it could not reach.
    """
    state: AttemptState | None = None
    for event in run.events():
        if isinstance(event.what, Began):
            if state:
                yield from task_reports(state)
            state = state_for(Plan.from_json(event.what.plan), event)
        elif state:
            state.apply(event)
    yield from run.report()["tasks"]
