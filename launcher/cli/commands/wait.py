"""`launch wait`."""

import os

from launcher.cli import terminal
from launcher.cli.parser import run_parser
from launcher.client import slurm_wait
from launcher.client.handle import RunHandle
from launcher.record.runs import Run, find_latest_run_of_job, find_run
from launcher.results.report import exit_code_of

_DESCRIPTION = """\
Wait for a run to end, show its verdict, and exit with its code.
For a Slurm job or array, wait for all of it, also while it is in the queue."""


def main(words: list[str]) -> int:
    name = run_parser("wait", _DESCRIPTION).parse_args(words).run
    if name is None:
        # Other Slurm jobs record their runs in the same home.
        return _wait_for(find_latest_run_of_job(os.environ.get("SLURM_JOB_ID")))
    code = slurm_wait.wait(name, terminal.say)
    if code is not None:
        return code
    return _wait_for(find_run(name))


def _wait_for(run: Run) -> int:
    handle = RunHandle(run, terminal.say)
    report = handle.wait()
    handle.say_closing_words(report)
    return exit_code_of(report)
