"""`launch stop`."""

import argparse
import os
import shlex
import signal

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import live_run_parser, whole
from launcher.client import live
from launcher.common import debuglog, identity
from launcher.common.control import launcher_file
from launcher.errors import EXIT_UNREACHABLE, Refused, Unreachable
from launcher.record.runs import UNFINISHED, Run, all_runs, find_run
from launcher.slurm import controller


def main(words: list[str]) -> int:
    parser = live_run_parser("stop", "Stop a run as SIGTERM would, and wait until nothing of it is left.")
    parser.add_argument("--now", action="store_true", help="skip the grace, and kill the workers")
    parser.add_argument(
        "--task", type=lambda text: whole(text, 0), metavar="N", help="only this task of a sweep"
    )
    parsed = parser.parse_args(words)
    if parsed.task is not None:
        return _stop_task(find_run(parsed.run) if parsed.run is not None else _the_live_one(), parsed)
    if parsed.run is None and not parsed.resources:
        parsed.run = _the_live_one().folder.path
    run = live.recorded_run(parsed)
    if run and (code := _through_the_launcher(run, parsed.now)) is not None:
        return code
    if run and run.outcome == "requeued":
        return _cancel_in_the_queue(run)
    if run and not live.may_be_on_hosts(run):
        terminal.say(f"run {run.id} is already over ({run.outcome})")
        return 0
    return _through_the_hosts(parsed, run)


def _stop_task(run: Run, parsed: argparse.Namespace) -> int:
    if parsed.now:
        raise Refused("--now cannot go with --task, which gives the task its grace\n  Drop it.")
    if (answer := live.ask(run, ask="stop-task", task=parsed.task)) is None:
        if not run.launcher_is_alive and run.about.survive and live.lacks_a_verdict(run):
            raise Refused(
                f"run {run.id} has lost its launcher, and stopping one task needs one\n"
                f"  First run `launch attach --detach {run.id}`."
            )
        state = "is over" if run.is_over else "has no launcher that answers"
        raise Refused(f"run {run.id} {state}\n  See `launch status {run.id}`.")
    if refusal := answer.get("refusal", "its launcher is too old to stop one task\n  Stop the whole run."):
        raise Refused(refusal)
    terminal.say(f"stopping task {parsed.task} of run {run.id}; the others go on")
    return 0


def _through_the_launcher(run: Run, now: bool) -> int | None:
    """The exit code; None if the launcher cannot be told."""
    if live.ask(run, ask="stop", now=now) is None and not _signal_launcher(run):
        return None
    terminal.say(f"stopping run {run.id}")
    report = live.await_end(run, through_requeues=False)
    if report["outcome"] == "requeued":  # just before the request came
        return _cancel_in_the_queue(run)
    terminal.say_closing_words(report, run.folder.file("logs"))
    return 0 if report["clean"] else EXIT_UNREACHABLE


def _cancel_in_the_queue(run: Run) -> int:
    """Between two allocations, the run is nothing but its Slurm job."""
    if not live.is_own_slurm_run(run):
        raise Refused(f"run {run.id} waits in Slurm's queue\n  On its cluster, run: scancel {run.slurm_job}")
    try:
        controller.run("scancel", str(run.slurm_job))
    except controller.SlurmError as error:
        raise Unreachable(f"cannot cancel Slurm job {run.slurm_job}: {error}\n  Try again.") from None
    terminal.say(f"run {run.id} was waiting in the queue, so Slurm job {run.slurm_job} is cancelled")
    return 0


def _signal_launcher(run: Run) -> bool:
    """Sends SIGTERM to a launcher that runs, but whose socket is out of sight. Returns whether it did."""
    if not (run.is_own and run.about.handles_signals and run.launcher_is_alive) or live.is_suspended(run):
        return False
    with debuglog.suppress(OSError):
        is_out_of_sight = not os.path.exists(launcher_file(run.id, "socket"))  # or else it hangs
        if (
            is_out_of_sight
            and run.about.launcher
            and identity.is_alive(run.about.launcher, may_be_elsewhere=True)
        ):
            os.kill(run.about.launcher["pid"], signal.SIGTERM)
            return True
    return False


def _through_the_hosts(parsed: argparse.Namespace, run: Run | None) -> int:
    from launcher.cli import hosts
    from launcher.cli.commands import stop_on_hosts

    target = hosts.on_hosts(parsed, run)
    if run is None:
        with debuglog.suppress(Refused):
            target = hosts.on_hosts(parsed, run := find_run(target.run_id))
        if run and (code := _through_the_launcher(run, parsed.now)) is not None:
            return code
    return stop_on_hosts.stop(target, parsed.now)


def _the_live_one() -> Run:
    def may_be_live(run: Run) -> bool:
        return run.outcome in UNFINISHED or (run.about.survive and run.needs_cleanup)

    runs = list(filter(may_be_live, all_runs()))
    runs = [run for run in runs if run.launched_here] or runs
    if len(runs) > 1:
        lines = [wording.clip(f"launch stop {run.id}  # {shlex.join(run.about.command)}", 76) for run in runs]
        raise Refused("\n  ".join([f"{len(runs)} runs are live; say which one to stop", *lines]))
    return runs[0] if runs else find_run(None)
