"""`launch wait`."""

import os

from launcher.cli import terminal
from launcher.cli.commands import wait_for_slurm
from launcher.cli.parser import run_parser
from launcher.client import live
from launcher.record.runs import Run, all_runs, find_run
from launcher.results.report import exit_code_of

_DESCRIPTION = """\
Wait for a run to end, show its verdict, and exit with its code.
For a Slurm job or array, wait for all of it, also while it is in the queue."""


def main(words: list[str]) -> int:
    name = run_parser("wait", _DESCRIPTION).parse_args(words).run
    if name is None:
        return _wait_for(_latest_run())
    if (code := wait_for_slurm.wait(name)) is not None:
        return code
    return _wait_for(find_run(name))


def _wait_for(run: Run) -> int:
    report = live.await_end(run)
    terminal.say_closing_words(report, run.folder.file("logs"))
    return exit_code_of(report)


def _latest_run() -> Run:
    """Inside a Slurm job, that job's: other jobs record their runs in the same home."""
    job = os.environ.get("SLURM_JOB_ID")
    own = [
        run for run in all_runs() if job and run.about.launcher and run.about.launcher.get("slurm_job") == job
    ]
    return own[-1] if own else find_run(None)
