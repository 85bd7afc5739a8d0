"""`launch status`."""

import argparse
import os
import shlex
import shutil
import sys
import time
from typing import Any

from rich.cells import cell_len, set_cell_size

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import live_run_parser
from launcher.client import live
from launcher.diagnosis.history import History
from launcher.errors import EXIT_UNREACHABLE, Refused, Unreachable
from launcher.output.console import STDOUT, terminal_width
from launcher.record.folder import HISTORY, rank_log
from launcher.record.logs import last_line
from launcher.record.runs import UNFINISHED, Run, all_runs
from launcher.render import status
from launcher.render.closing import output_places
from launcher.render.sparklines import sparklines, trends_of
from launcher.render.split import split_table

_ENDED_RUNS_LISTED = 15
_LONGEST_COMMAND = 40
_WATCH_INTERVAL = 1.0
_NARROWEST_LAST_LINE = 26
_SPLIT_ROWS, _SPLIT_LINES = 3, 3


def main(words: list[str]) -> int:
    parser = live_run_parser("status", "List the runs, or show what each rank of RUN is doing.")
    parser.add_argument("--watch", action="store_true", help="keep showing RUN (or the latest) until it ends")
    parser.add_argument("--all", action="store_true", help="every run, or every rank, however many")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each time")
    parsed = parser.parse_args(words)
    if parsed.run is None and not parsed.watch:
        if parsed.resources:
            return _list_on_hosts(parsed)
        _list(parsed.json, parsed.all)
        return 0
    run = live.recorded_run(parsed, needs_launcher=False)
    while True:
        document = _status(parsed, run)
        if parsed.json:
            terminal.show_json(document, one_line=parsed.watch)
        elif parsed.watch and sys.stdout.isatty():
            terminal.redraw(_screen(document, parsed.all))
        else:
            terminal.put("\n".join(_screen(document, parsed.all)) + "\n")
        sys.stdout.flush()
        if not parsed.watch or document["outcome"] not in UNFINISHED:
            return 0
        parsed.run = run.folder.path if run else document["run_id"]
        run = live.recorded_run(parsed)
        time.sleep(_WATCH_INTERVAL)


def _outline(run: Run) -> dict[str, Any]:
    about = {
        key: getattr(run.about, key)
        for key in ("run_id", "started", "command", "launcher_host", "launcher_pid")
    }
    size = (run.folder.read("plan.json") or {}).get("world_size")
    return about | {
        "outcome": run.outcome,
        "name": run.about.name,
        "world_size": size,
        "folder": run.folder.path,
        "slurm_job": run.slurm_name,
    }


def _list(as_json: bool, everything: bool) -> None:
    outlines = [(run, _outline(run)) for run in all_runs()]
    if as_json:
        return terminal.show_json({"runs": [each for _, each in outlines]})
    if not outlines:
        return terminal.show("no runs yet")
    outlines = [(run, each) for run, each in outlines if everything or each["outcome"] != "refused"]
    if not outlines:
        return terminal.show("no runs yet; --all lists the launches that were refused")
    older = [] if everything else outlines[:-_ENDED_RUNS_LISTED]
    hidden = {run.id for run, each in older if each["outcome"] not in UNFINISHED}
    rows = [
        (
            run.id,
            each["name"] and wording.clip(each["name"], 40 if everything else 16),
            each["slurm_job"],
            "waiting" if each["outcome"] == "running" and run.about.waiting else each["outcome"],
            _age(each["started"]),
            each["world_size"],
            None if run.launched_here or each["slurm_job"] else each["launcher_host"],
            shlex.join(each["command"]) if everything else _short(each["command"]),
        )
        for run, each in outlines
        if run.id not in hidden
    ]
    terminal.show_table(
        ["run", "name", "Slurm job", "state", "started", "workers", "launched from", "command"], rows
    )
    if hidden:
        terminal.show(f"and {len(hidden):,} older: --all lists them, and `launch prune` removes them")


def _short(command: list[str]) -> str:
    return wording.clip(shlex.join([*map(os.path.basename, command[:1]), *command[1:]]), _LONGEST_COMMAND)


def _list_on_hosts(parsed: argparse.Namespace) -> int:
    from launcher.cli import hosts

    outlines, failures = hosts.list_runs(parsed)
    rows = [
        (
            each["run_id"],
            "ended"
            if each["outcome"] != "running"
            else "unattended"
            if each["attended"] is False
            else "running",
            _age(each["started"]),
            each["world_size"],
            each["launcher_host"],
            wording.some(each["hosts"]),
            shlex.join(each["command"]),
        )
        for each in outlines
    ]
    if parsed.json:
        unreachable = [{"host": host.name, "problem": error.problem} for host, error in failures]
        terminal.show_json({"runs": outlines, "unreachable": unreachable})
    elif rows:
        terminal.show_table(["run", "state", "started", "workers", "launched from", "hosts", "command"], rows)
    else:
        terminal.show(
            "no runs of yours on the hosts that answered" if failures else "no runs of yours on these hosts"
        )
    return EXIT_UNREACHABLE if failures else 0


def _age(started: float | None) -> str | None:
    return f"{wording.duration(max(1, round(time.time() - started)))} ago" if started else None


def _status(parsed: argparse.Namespace, run: Run | None) -> dict[str, Any]:
    """From the launcher; else from the hosts; else from the run's folder."""
    if run and (answer := live.ask(run, ask="status", with_trends=parsed.watch)):
        return _outline(run) | {"outcome": "running"} | answer
    if live.should_ask_hosts(parsed, run):
        from launcher.cli import hosts

        target = hosts.on_hosts(parsed, run)
        try:
            answer = hosts.ask(target, "status")
        except Unreachable as error:
            if run is None or run.launcher_is_alive:
                raise
            terminal.say(str(error), "warning")
        # The folder tells more of a job that has simply ended with its launcher.
        if run is None or (answer and (answer["outcome"] == "running" or run.about.survive)):
            if answer is None:
                raise Refused(f"these hosts have no workers of run {target.run_id}\n  See `launch status`.")
            return answer | ({"folder": run.folder.path, "slurm_job": run.slurm_name} if run else {})
    assert run
    trends = {"trends": trends_of(History.from_json(run.folder.read(HISTORY)))} if parsed.watch else {}
    return _recorded_status(run) | trends


def _recorded_status(run: Run) -> dict[str, Any]:
    report = run.report()
    rows = [
        status.recorded_row(rank, last_line(run.folder.file(rank_log(rank["rank"]))))
        for rank in report["ranks"]
    ]
    summary = report["summary"]
    if report["outcome"] == "running":
        summary = "its launcher does not answer" if live.goes_on(run) else live.where_to_ask(run)
    kept = {key: report[key] for key in ("outcome", "seconds", "restarts", "synced")}
    return (
        _outline(run)
        | kept
        | {"phase": None, "summary": summary, "findings": report.get("findings", []), "ranks": rows}
    )


def _screen(document: dict[str, Any], everything: bool) -> list[str]:
    run_id = document["run_id"]
    restarts = f", {wording.count(document['restarts'], 'restart')}" if document["restarts"] else ""
    state = f"{document['phase'] or document['outcome']} ({wording.duration(document['seconds'])}{restarts})"
    job = f" (Slurm job {document['slurm_job']})" if document["slurm_job"] else ""
    job += f" ({document['name']})" if document.get("name") else ""
    title = wording.clip(f"run {run_id}{job}: {state}  {shlex.join(document['command'])}", 79)
    texts = [title, document["summary"], *output_places(document["synced"])]
    if document["outcome"] == "launcher-lost":
        texts.append(f"to be sure that nothing is left: launch cleanup {run_id}")
    lines = terminal.fitted("\n".join(filter(None, texts))).split("\n")
    if trends := document.get("trends"):
        lines += sparklines(trends, terminal.has_unicode())
    if rows := document["ranks"]:
        table = split_table(rows, _SPLIT_ROWS * (1 + 4 * everything), _SPLIT_LINES)
        below = terminal.fitted("\n".join(["", *table])).split("\n") if table else []
        room = max(8, shutil.get_terminal_size().lines - len(lines) - len(below) - 4)
        lines += ["", *rank_table(rows, terminal_width(STDOUT) or 1000, None if everything else room), *below]
    return lines


def rank_table(rows: list[status.Row], width: int, height: int | None) -> list[str]:
    """Where the figures leave too little room, each last line goes below its row."""
    for below in (False, True):
        groups = status.fold(rows, height // (1 + below) if height else len(rows))
        heading, *figures = wording.columns(status.HEADINGS, map(status.cells, groups))
        taken = max(map(len, [heading, *figures]))
        if width - taken >= _NARROWEST_LAST_LINE:
            break
    lines = [heading if below else f"{heading:{taken}}  last line"]
    for row, group in zip(figures, groups, strict=True):
        last = next((each["last_line"] for each in group if each["last_line"]), "").expandtabs(1)
        lines += [row, f"  | {last}"] if below else [f"{row:{taken}}  {last}".rstrip()]
    if len(groups) < len(rows):
        lines.append("folded rows show the median pace and the most memory; --all unfolds them")
    return [line if cell_len(line) <= width else set_cell_size(line, width - 3) + "..." for line in lines]
