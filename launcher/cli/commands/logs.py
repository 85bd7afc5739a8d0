"""`launch logs`."""

import os
import sys

from launcher.cli.parser import live_run_parser, whole
from launcher.client import live
from launcher.errors import Refused
from launcher.output.relay import tame
from launcher.record.folder import JOINT_LOG, rank_log, task_log
from launcher.record.log_times import has_times
from launcher.record.logs import read_log
from launcher.record.runs import Run


def main(words: list[str]) -> int:
    def number(text: str) -> int:
        return whole(text, 0, 999_999_999)

    parser = live_run_parser("logs", "Print a run's output: every rank's and the launcher's, in order.")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    parser.add_argument("-n", "--lines", type=number, metavar="N", help="begin N lines before the end")
    parser.add_argument("-t", "--timestamps", action="store_true", help="say when each line came")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--rank", type=number, metavar="N", help="only this rank's")
    only.add_argument("--task", type=number, metavar="N", help="only this task's, after --each")
    parsed = parser.parse_args(words)
    run = live.recorded_run(parsed, needs_launcher=False)

    def put(lines: bytes) -> None:
        sys.stdout.buffer.write(tame(lines) if sys.stdout.isatty() else lines)
        sys.stdout.buffer.flush()

    def may_grow() -> bool:
        assert run
        return bool(parsed.follow) and not run.reopened().is_over

    if run:
        path = run.folder.file(_log_name(run, parsed.rank, parsed.task))
        if parsed.timestamps and os.path.exists(path) and os.path.getsize(path) and not has_times(path):
            raise Refused(f"run {run.id} has no record of when its lines came\n  Leave --timestamps out.")
        for lines in read_log(path, parsed.lines, may_grow, parsed.timestamps):
            put(lines)
    is_written = run and run.launcher_is_alive and not live.is_suspended(run)
    if not is_written and live.should_ask_hosts(parsed, run):
        from launcher.cli.commands.logs_on_hosts import show_output

        show_output(parsed, run, put)
    return 0


def _log_name(run: Run, rank: int | None, task: int | None) -> str:
    if task is not None:
        if task >= run.about.tasks:
            have = f"Its tasks are 0-{run.about.tasks - 1}." if run.about.tasks else "Use --rank."
            raise Refused(f"run {run.id} has no task {task}\n  {have}")
        return task_log(task)
    if rank is None:
        return JOINT_LOG
    if (plan := run.plan()) and rank >= plan.world_size:
        raise Refused(f"run {run.id} has no rank {rank}\n  Its last rank is {plan.world_size - 1}.")
    return rank_log(rank)
