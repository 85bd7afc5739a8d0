"""Independent tasks: how they all fared."""

from collections.abc import Mapping
from typing import Any

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.outcome import CUT_CODES
from launcher.diagnosis.task_book import Try
from launcher.planning.model import Worker
from launcher.render.table import table
from launcher.results.report import TaskReport

_MOST_ROWS = 40


def task_reports(state: AttemptState) -> list[TaskReport]:
    skipped = set(state.settings.skipped)
    return [_task_report(state, n) for n in range(len(state.settings.tasks)) if n not in skipped]


def _task_report(state: AttemptState, number: int) -> TaskReport:
    report: TaskReport = {
        "task": number,
        "args": list(state.settings.tasks[number]),
        "rank": None,
        "host": None,
        "gpu": None,
        "exit_code": None,
        "stopped": False,
        "ended_by": None,
        "tries": state.tasks.tries_of(number),
        "may_still_run": False,
        "seconds": None,
        "peak_gpu_memory": None,
        "would_fit": None,
        "error": None,
    }
    if last := state.tasks.latest.get(number):
        _fill_in_try(report, state.plan.workers[last.assigned.worker], last)
    if number in state.tasks.withdrawn:
        report["ended_by"] = "stopped"
    return report


def _fill_in_try(report: TaskReport, worker: Worker, last: Try) -> None:
    facts = last.facts
    report["rank"] = worker.rank
    report["host"] = worker.host
    report["gpu"] = worker.gpu
    report["exit_code"] = facts.exit_code
    if facts.cut:
        report["ended_by"] = facts.cut
        report["stopped"] = facts.cut == "stopped"
    elif facts.exit:
        report["stopped"] = bool(facts.exit.asked)
    report["may_still_run"] = facts.may_still_run or not (facts.exit or facts.is_lost)
    if facts.exited_at and facts.started_at:
        report["seconds"] = round(max(0.0, facts.exited_at - facts.started_at), 2)
    peak = facts.evidence.peak_gpu_memory
    report["peak_gpu_memory"] = peak
    if peak and worker.device.memory:
        report["would_fit"] = worker.device.memory // peak
    report["error"] = error_of(last)


def error_of(last: Try) -> str | None:
    facts = last.facts
    if facts.cut == "timeout":
        location = facts.cut_at
        where = (
            f", in {location.function} ({location.file.rpartition('/')[2]}:{location.line})"
            if location
            else ""
        )
        return f"it was ended at --task-timeout{where}"
    if facts.cut:
        return "its host was lost" if facts.cut == "host-lost" else None
    error = last.rank_facts.error
    return error.message.partition("\n")[0] if error and facts.exit_code else None


def has_failed(task: Mapping[str, Any]) -> bool:
    """Takes an entry of a report's `tasks`."""
    ended_by = task.get("ended_by")
    return ended_by in CUT_CODES or (bool(task["exit_code"]) and not (ended_by or task["stopped"]))


def _ending(task: Mapping[str, Any]) -> object:
    if task["rank"] is None:
        return "not run"
    if task.get("ended_by"):
        return task["ended_by"]
    if task["stopped"]:
        return "stopped"
    return task["exit_code"]


def task_table(reports: list[TaskReport], everything: bool = False) -> str:
    """Draws the table of tasks. Of a long list it shows the failed ones, and those with the most GPU memory."""
    notable = sorted(reports, key=lambda each: (not has_failed(each), -(each["peak_gpu_memory"] or 0)))
    shown = reports if everything else sorted(notable[:_MOST_ROWS], key=lambda each: each["task"])
    rows = [
        (
            each["task"],
            each["host"],
            each["gpu"] if each["gpu"] is None else str(each["gpu"])[:12],
            _ending(each),
            each["tries"] if each.get("tries", 0) > 1 else None,
            None if each["seconds"] is None else wording.duration(each["seconds"]),
            each["peak_gpu_memory"] and wording.size(each["peak_gpu_memory"]),
            each["would_fit"],
            wording.clip(" ".join(each["args"]), 200 if everything else 24) or None,
        )
        for each in shown
    ]
    lines = table(
        ("task", "host", "GPU", "exit", "tries", "time", "GPU peak", "would fit", "arguments"), rows
    )
    if len(shown) < len(reports):
        lines.append(f"and {len(reports) - len(shown):,} more, in `launch report`")
    return "\n".join(lines)
