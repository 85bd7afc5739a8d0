"""Stopping a run whose launcher cannot be told. The run is called over only when the hosts say so."""

import asyncio
from collections.abc import Callable

from launcher import protocol as p
from launcher import wording
from launcher.client import cleanup
from launcher.client.on_hosts import Target
from launcher.common import debuglog
from launcher.errors import Unreachable
from launcher.hosts.env import Say
from launcher.hosts.pool import hosts_error
from launcher.supervisor import takeover
from launcher.supervisor.takeover import Survey

TakeOverAndStop = Callable[[Target, bool], int]
"""Makes the caller the run's launcher, and stops the run. It takes the target and `now`, and returns the exit code."""


def stop_on_hosts(target: Target, now: bool, take_over_and_stop: TakeOverAndStop, say: Say) -> int:
    """Takes the run over and stops it, which gives it a verdict. If that cannot be done, ends its processes."""
    run = target.run
    seen = target.survey(p.Query(target.run_id))
    is_live = any(map(takeover.is_live, seen.replies))
    if is_live:
        say(f"stopping run {target.run_id} through its hosts", "")
    latest = seen.latest_handover(target.options)
    handover = latest[0] if latest else None
    can_take_over = handover is not None and takeover.can_be_taken_over(handover)
    if is_live and can_take_over and (run is None or run.lacks_a_verdict):
        return take_over_and_stop(target, now)

    # Only the handover has the run's own grace. Without one, the default is all that is known.
    options = handover.spec.options if handover else target.options
    grace = 0 if now else options.grace
    has_ended_any = _end_processes(target, seen, grace)
    if run and run.launcher_is_alive and not is_live:
        raise Unreachable(
            f"the launcher of run {run.id} (pid {run.about.launcher_pid}) does not answer, and no host has the run\n"
            "  If it was suspended, resume it with fg or bg."
        )
    if run and run.launcher_is_alive is False:
        with debuglog.suppress(OSError):
            run.mark_cleaned()
    if is_live or has_ended_any:
        say(f"run {target.run_id} is stopped, and nothing of it is left", "")
    else:
        outcome = run.outcome if run else "no host has it"
        say(f"run {target.run_id} is already over ({outcome})", "")
    return 0


def _end_processes(target: Target, seen: Survey, grace: float) -> bool:
    """Ends the run's processes, and returns whether there were any. Raises unless all are known to be gone."""
    unreached = {host.label for host, _ in seen.failures}
    dialers = [dialer for dialer in target.dialers if dialer.host.label not in unreached]
    request = p.Cleanup(target.run_id, dry_run=False, grace=grace)
    outcome = asyncio.run(cleanup.clean_hosts(dialers, request))
    if failures := seen.failures + outcome.failures:
        raise Unreachable(
            f"run {target.run_id} may still be running: {hosts_error(failures, 'could not be asked')}"
        )
    if left := [str(each["pid"]) for _, each in outcome.processes if each["state"] != "ended"]:
        raise Unreachable(
            f"pid {wording.some(left)} of the run could not be ended\n  See `launch cleanup {target.run_id}`."
        )
    return bool(outcome.processes)
