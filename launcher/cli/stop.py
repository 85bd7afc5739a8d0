"""`launch stop`."""

import shlex

from launcher import wording
from launcher.cli import live, terminal
from launcher.cli.parser import run_parser
from launcher.errors import EXIT_UNREACHABLE, Refused
from launcher.record.runs import Run, all_runs, find_run


def main(words: list[str]) -> int:
    parser = run_parser("stop", "Stop a run as SIGTERM would, and wait until nothing of it is left.")
    parser.add_argument("--now", action="store_true", help="skip the grace, and kill the workers")
    parsed = parser.parse_args(words)
    run = _the_live_one() if parsed.run is None else find_run(parsed.run)
    if live.ask(run, ask="stop", now=parsed.now) is None:
        outcome = run.outcome  # may replay all the events
        terminal.say(f"run {run.id} is already over ({outcome})")
        if outcome == "launcher-lost":
            terminal.say(f"to be sure that nothing is left: launch cleanup {run.id}")
        return 0
    terminal.say(f"stopping run {run.id}")
    report = live.await_end(run)
    terminal.say_closing_words(report, run.folder.file("logs"))
    return 0 if report["clean"] else EXIT_UNREACHABLE


def _the_live_one() -> Run:
    runs = [run for run in all_runs() if run.outcome == "running"]
    runs = [run for run in runs if run.launched_here] or runs
    if len(runs) > 1:
        lines = [
            wording.clip(f"launch stop {run.id}  # {shlex.join(run.about['command'])}", 76) for run in runs
        ]
        raise Refused("\n  ".join([f"{len(runs)} runs are live; say which one to stop", *lines]))
    return runs[0] if runs else find_run(None)
