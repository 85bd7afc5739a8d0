"""Independent tasks: how they all fared."""

from typing import TYPE_CHECKING, Any

from launcher import wording
from launcher.diagnosis.outcome import Verdict

if TYPE_CHECKING:  # the announcer needs this module before the diagnosis is loaded
    from launcher.diagnosis.attempt_state import AttemptState

_MOST_ROWS = 40


def task_reports(state: "AttemptState") -> list[dict[str, Any]]:
    reports = []
    for number, args in enumerate(state.settings.tasks):
        rank, facts = state.tasks.get(number, (None, None))
        worker = None if rank is None else state.plan.workers[rank]
        exit = facts and facts.exit
        peak = facts.evidence.peak_gpu_memory if facts else None
        error = facts and (facts.raised or facts.evidence.last.raised)
        reports.append(
            {
                "task": number,
                "args": list(args),
                "rank": rank,
                "host": worker and worker.host,
                "gpu": worker and worker.gpu,
                "exit_code": facts and facts.exit_code,
                "stopped": bool(exit and exit.asked),
                "seconds": round(max(0.0, facts.exited_at - facts.started_at), 2)
                if facts and facts.exited_at and facts.started_at
                else None,
                "peak_gpu_memory": peak,
                "would_fit": worker.device.memory // peak
                if worker and peak and worker.device.memory
                else None,
                "error": error.message.splitlines()[0] if error and exit and exit.code else None,
            }
        )
    return reports


def judge_tasks(state: "AttemptState") -> Verdict:
    reports = task_reports(state)
    failed = [each for each in reports if each["exit_code"]]
    if not failed:
        return Verdict(
            "succeeded",
            0,
            f"{wording.count(len(reports), 'task')} finished in {wording.duration(state.took)}",
        )
    lines = [f"{len(failed)} of {wording.count(len(reports), 'task')} failed"]
    for each in failed[:5]:
        how = wording.clip(each["error"] or f"exit code {each['exit_code']}", 200)
        lines.append(f"task {each['task']} (rank {each['rank']}, {each['host']}): {how}")
    return Verdict(
        "failed", failed[0]["exit_code"], "\n  ".join(lines), tuple(sorted({t["rank"] for t in failed}))
    )


def task_table(reports: list[dict[str, Any]], everything: bool = False) -> str:
    """Of a long list, the failed tasks and the hungriest are shown."""
    notable = sorted(reports, key=lambda each: (not each["exit_code"], -(each["peak_gpu_memory"] or 0)))
    shown = reports if everything else sorted(notable[:_MOST_ROWS], key=lambda each: each["task"])
    rows = [
        (
            each["task"],
            each["host"],
            each["gpu"] if each["gpu"] is None else str(each["gpu"])[:12],
            "not run" if each["rank"] is None else "stopped" if each["stopped"] else each["exit_code"],
            None if each["seconds"] is None else wording.duration(each["seconds"]),
            each["peak_gpu_memory"] and wording.size(each["peak_gpu_memory"]),
            each["would_fit"],
            wording.clip(" ".join(each["args"]), 200 if everything else 24) or None,
        )
        for each in shown
    ]
    lines = wording.columns(
        ("task", "host", "GPU", "exit", "time", "GPU peak", "would fit", "arguments"), rows
    )
    more = (
        [f"and {len(reports) - len(shown):,} more, in `launch report`"] if len(shown) < len(reports) else []
    )
    return "\n".join([*lines, *more])
