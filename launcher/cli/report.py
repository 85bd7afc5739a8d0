"""`launch report`."""

from typing import Any

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import run_parser
from launcher.record.runs import find_run
from launcher.render.closing import describe_time, output_places
from launcher.render.tasks import task_table

_BAR = 10


def main(words: list[str]) -> int:
    parser = run_parser("report", "Show a run's verdict, and how each rank fared.")
    parser.add_argument("--json", action="store_true", help="print report.json")
    parsed = parser.parse_args(words)
    run = find_run(parsed.run)
    report = run.report()
    if parsed.json:
        terminal.show_json(report)
        return 0
    terminal.show(f"run {run.id}: {report['outcome']} ({describe_time(report)})")
    for number, attempt in enumerate(report["attempts"][:-1]):
        terminal.show(f"attempt {number}: {attempt['summary'].splitlines()[0]}")
    for text in (
        report["summary"],
        *(slow["text"] for slow in report["slow"]),
        *report["notes"],
        *output_places(report["synced"]),
    ):
        if text != report["outcome"]:
            terminal.show(text)
    if report["tasks"]:
        terminal.show(f"\n{task_table(report['tasks'], everything=True)}")
    elif report["ranks"]:
        headings = ["rank", "host", "GPU", "exit", "step", "memory", "GPU memory", "working (#), waiting (.)"]
        terminal.show("")
        terminal.show_table(headings, map(_row, report["ranks"]))
    terminal.show(f"\nfolder: {run.folder.path}")
    return 0


def _row(rank: dict[str, Any]) -> list[object]:
    share = rank["waiting_share"]
    waiting = round((share or 0) * _BAR)
    return [
        rank["rank"],
        rank["host"],
        wording.clip(str(rank["gpu"]), 12) if rank["gpu"] is not None else None,
        "stopped" if rank["stopped"] else "-" if rank["exit_code"] is None else rank["exit_code"],
        rank["step_seconds"] and wording.duration(rank["step_seconds"]),
        rank["peak_memory"] and wording.size(rank["peak_memory"]),
        rank["peak_gpu_memory"] and wording.size(rank["peak_gpu_memory"]),
        None if share is None else f"{'#' * (_BAR - waiting)}{'.' * waiting} {share:4.0%} waiting",
    ]
