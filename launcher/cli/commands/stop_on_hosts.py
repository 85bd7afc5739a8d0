"""`launch stop` for a run whose launcher cannot be told. It says "over" only when the hosts do."""

import asyncio
from dataclasses import replace

from launcher import protocol as p
from launcher import wording
from launcher.cli import signals, terminal
from launcher.cli.commands.attach import taken_over
from launcher.cli.hosts import Target
from launcher.client import cleanup
from launcher.client.live import lacks_a_verdict
from launcher.common import debuglog
from launcher.errors import EXIT_UNREACHABLE, Unreachable
from launcher.hosts.pool import hosts_error
from launcher.supervisor import takeover

_GRACE = 30.0


def stop(target: Target, now: bool) -> int:
    """Takes the run over and stops it, which gives it a verdict. What cannot be taken over is swept."""
    seen = target.survey(p.Query(target.run_id))
    live = list(filter(takeover.is_live, seen.sightings))
    if live:
        terminal.say(f"stopping run {target.run_id} through its hosts")
    latest = seen.latest_handover(target.options)
    can_take_over = latest is not None and takeover.can_be_taken_over(latest[0])
    if live and can_take_over and (target.run is None or lacks_a_verdict(target.run)):
        return asyncio.run(
            _take_over_and_stop(replace(target, options=target.options._replace(show_ranks=())), now)
        )
    request = p.Cleanup(target.run_id, False, 0 if now else _GRACE)
    unreached = {host.label for host, _ in seen.failures}
    outcome = asyncio.run(
        cleanup.clean_hosts([d for d in target.dialers if d.host.label not in unreached], request)
    )
    if failures := seen.failures + outcome.failures:
        raise Unreachable(
            f"run {target.run_id} may still be running: {hosts_error(failures, 'could not be asked')}"
        )
    if left := [each for _, each in outcome.processes if each["state"] != "ended"]:
        pids = wording.some([str(each["pid"]) for each in left])
        raise Unreachable(
            f"pid {pids} of the run could not be ended\n  See `launch cleanup {target.run_id}`."
        )
    run = target.run
    if run and run.launcher_is_alive and not live:
        raise Unreachable(
            f"the launcher of run {run.id} (pid {run.about.launcher_pid}) does not answer, and no host has the run\n"
            "  If it was suspended, resume it with fg or bg."
        )
    if run and run.launcher_is_alive is False:
        with debuglog.suppress(OSError):
            run.mark_cleaned()
    if live or outcome.processes:
        terminal.say(f"run {target.run_id} is stopped, and nothing of it is left")
    else:
        terminal.say(f"run {target.run_id} is already over ({run.outcome if run else 'no host has it'})")
    return 0


async def _take_over_and_stop(target: Target, now: bool) -> int:
    job = await taken_over(target, even_if_attended=True)
    signals.install(job)
    return 0 if (await job.run(only_to_stop=True, hurry=now))["clean"] else EXIT_UNREACHABLE
