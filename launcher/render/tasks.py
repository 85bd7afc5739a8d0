"""Independent tasks: how they all fared."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from launcher import wording
from launcher.diagnosis.outcome import CUT_CODES
from launcher.results.report import TaskReport

if TYPE_CHECKING:  # the announcer needs this module before the diagnosis is loaded
    from launcher.diagnosis.attempt_state import AttemptState
    from launcher.diagnosis.rank_facts import RankFacts

_MOST_ROWS = 40


def task_reports(state: "AttemptState") -> list[TaskReport]:
    skipped = set(state.settings.skipped)
    return [_task_report(state, n) for n in range(len(state.settings.tasks)) if n not in skipped]


def _task_report(state: "AttemptState", number: int) -> TaskReport:
    last = state.tasks.latest.get(number)
    worker = state.plan.workers[last.assigned.rank] if last else None
    facts = last.facts if last else None
    peak = facts.evidence.peak_gpu_memory if facts else None
    is_withdrawn = number in state.tasks.withdrawn
    return {
        "task": number,
        "args": list(state.settings.tasks[number]),
        "rank": worker.rank if worker else None,
        "host": worker.host if worker else None,
        "gpu": worker.gpu if worker else None,
        "exit_code": facts.exit_code if facts else None,
        "stopped": bool(
            facts and (facts.cut == "stopped" or (facts.exit and facts.exit.asked and not facts.cut))
        ),
        "ended_by": "stopped" if is_withdrawn else (facts and facts.cut) or None,
        "tries": state.tasks.tries_of(number),
        "may_still_run": bool(facts and (facts.may_still_run or not (facts.exit or facts.is_lost))),
        "seconds": round(max(0.0, facts.exited_at - facts.started_at), 2)
        if facts and facts.exited_at and facts.started_at
        else None,
        "peak_gpu_memory": peak,
        "would_fit": worker.device.memory // peak if worker and peak and worker.device.memory else None,
        "error": error_of(facts) if facts else None,
    }


def error_of(facts: "RankFacts") -> str | None:
    if facts.cut == "timeout":
        place = facts.cut_at
        where = f", in {place.function} ({place.file.rpartition('/')[2]}:{place.line})" if place else ""
        return f"it was ended at --task-timeout{where}"
    if facts.cut:
        return "its host was lost" if facts.cut == "host-lost" else None
    error = facts.raised or facts.evidence.last.raised
    return error.message.partition("\n")[0] if error and facts.exit_code else None


def has_failed(task: Mapping[str, Any]) -> bool:
    """Takes an entry of a report's `tasks`."""
    ended_by = task.get("ended_by")
    return ended_by in CUT_CODES or (bool(task["exit_code"]) and not (ended_by or task["stopped"]))


def _ending(task: Mapping[str, Any]) -> object:
    if task["rank"] is None:
        return "not run"
    return task.get("ended_by") or ("stopped" if task["stopped"] else task["exit_code"])


def task_table(reports: list[TaskReport], everything: bool = False) -> str:
    """Of a long list, the failed tasks and the hungriest are shown."""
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
    lines = wording.columns(
        ("task", "host", "GPU", "exit", "tries", "time", "GPU peak", "would fit", "arguments"), rows
    )
    more = (
        [f"and {len(reports) - len(shown):,} more, in `launch report`"] if len(shown) < len(reports) else []
    )
    return "\n".join([*lines, *more])
