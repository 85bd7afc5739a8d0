"""Finding a run and asking its launcher, for the commands that are about a live one."""

import argparse
import time
from typing import Any

from launcher.common import debuglog, identity
from launcher.common.control import ask_launcher
from launcher.errors import Refused
from launcher.record.runs import Run, find_run
from launcher.results.report import Report

_PATIENCE = 10.0
_WAIT_FOR_A_SOCKET = 3.0


def recorded_run(parsed: argparse.Namespace, needs_launcher: bool = True) -> Run | None:
    """The run that the command line names. With --resources, one that has no folder here is left to the hosts."""
    if not parsed.resources or parsed.run == "":
        run = find_run(parsed.run)
        if (
            not run.launched_here
            and run.outcome == "running"
            and needs_launcher
            and not is_own_slurm_run(run)
        ):
            raise Refused(f"{where_to_ask(run)}\n  Log in there, or ask its hosts with --resources FILE.")
        return run
    with debuglog.suppress(Refused):
        return find_run(parsed.run) if parsed.run else None
    return None


def ask(run: Run, patience: float = _PATIENCE, **request: object) -> dict[str, Any] | None:
    """The launcher's answer; None if it gives none, as when it has ended, is suspended or is out of reach."""
    if not run.launched_here and run.outcome == "running" and is_own_slurm_run(run) and run.about.slurm_node:
        from launcher.client.login_node import ask_through_slurm

        return ask_through_slurm(run, request, patience)
    began = time.monotonic()
    while run.launcher_is_alive and not is_suspended(run) and time.monotonic() < began + _WAIT_FOR_A_SOCKET:
        if (answer := ask_launcher(run.id, request, patience)) is not None:
            return answer
        time.sleep(0.05)  # it may be just starting, or just ending
    return None


def is_own_slurm_run(run: Run) -> bool:
    """Whether this user can reach the run from here with srun."""
    return run.is_own and run.is_known_to_slurm


def is_suspended(run: Run) -> bool:
    return identity.state_of(run.about.launcher_pid) == "T"


def may_be_on_hosts(run: Run) -> bool:
    """Whether anything of the run may still be running, for all that its folder says."""
    return bool(run.launcher_is_alive) or run.needs_cleanup


def lacks_a_verdict(run: Run) -> bool:
    """Whether only the hosts can say what became of the run."""
    return run.written_outcome in ("running", "taken-over") and may_be_on_hosts(run)


def should_ask_hosts(parsed: argparse.Namespace, run: Run | None) -> bool:
    """Whether to ask in place of a launcher that gave no answer. A folder from elsewhere needs --resources."""
    return run is None or (
        lacks_a_verdict(run)
        and bool(parsed.resources or (run.launched_here and run.is_own) or _runs_in_slurm(run))
    )


def _runs_in_slurm(run: Run) -> bool:
    return is_own_slurm_run(run) and run.outcome == "running"


def goes_on(run: Run) -> bool:
    """Whether the run is known to have a launcher, or to be waiting in Slurm's queue for its next."""
    return bool(run.launcher_is_alive) or (not run.is_over and run.is_known_to_slurm)


def await_end(run: Run, through_requeues: bool = True) -> Report:
    """Waits until the run has no launcher that can be seen from here, and returns the report."""
    while True:
        is_live = goes_on(run) and (through_requeues or run.launcher_is_alive or run.outcome != "requeued")
        before, run = run, run.reopened()  # another launcher may have taken it over
        if not is_live and run.about == before.about:
            break
        time.sleep(0.1 if run.launched_here else 0.5)
    report = run.report()
    if report["outcome"] == "running" or (report["outcome"] == "requeued" and through_requeues):
        raise Refused(
            f"{where_to_ask(run)}\n  Log in there. `launch logs` and `launch report` work from here."
        )
    return report


def where_to_ask(run: Run) -> str:
    if run.launched_here:
        return f"the launcher of run {run.id} cannot be seen from here, as from another container"
    return f"run {run.id} was launched from {run.about.launcher_host}, and only that machine can reach its launcher"
