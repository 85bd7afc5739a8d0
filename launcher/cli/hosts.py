"""Asking a run's hosts, for the commands whose launcher cannot answer."""

import argparse
import asyncio
import re
import shlex
from dataclasses import dataclass
from typing import Any

from launcher import protocol as p
from launcher import wording
from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.client import cleanup, remote_view
from launcher.errors import Refused, Unreachable
from launcher.hosts.dialing import load_hosts, make_dialer
from launcher.hosts.pool import hosts_error
from launcher.options.record import Options
from launcher.planning.hosts import Host
from launcher.record.runs import Run
from launcher.supervisor import takeover
from launcher.supervisor.takeover import Survey
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError


@dataclass(frozen=True)
class Target:
    """A run, and the hosts on which to look for it."""

    run_id: str
    run: Run | None
    """Its folder, if this machine has one."""
    options: Options
    dialers: list[Dialer]

    def survey(self, query: p.Query) -> Survey:
        """Asks the hosts. Those that only the run itself names, such as a first launcher's own, are asked too."""

        async def ask() -> Survey:
            seen = await takeover.survey(self.dialers, query)
            if not (latest := seen.latest_handover(self.options)):
                return seen
            known = {each.host.label for each in self.dialers}
            hosts = takeover.as_reached_from_here(latest[0], seen.sightings).plan.hosts
            more = [make_dialer(host, latest[0].spec.options) for host in hosts if host.label not in known]
            rest = await takeover.survey(more, query)
            found = {each.found.agent: each for each in rest.sightings + seen.sightings}
            return Survey(list(found.values()), seen.failures + rest.failures)

        return asyncio.run(ask())


def on_hosts(parsed: argparse.Namespace, run: Run | None) -> Target:
    """The run that the command line means: `run`, or else the one that the hosts of --resources know."""
    options = shared.read_options(parsed, [])
    if run and not parsed.resources:
        return Target(run.id, run, cleanup.as_recorded(run, options), cleanup.recorded_dialers(run, options))
    if run and run.is_own:
        options = cleanup.as_recorded(run, options)
    dialers = listed_dialers(parsed, options)
    return Target(run.id if run else _identify(parsed.run or "", dialers, options), run, options, dialers)


def ask(target: Target, question: str) -> dict[str, Any] | None:
    """What the hosts answer in place of the launcher; None if they know nothing of the run's workers."""
    seen = target.survey(remote_view.query_for(target.run_id, question))
    if seen.failures and not seen.sightings:
        unreached = hosts_error(seen.failures, "could not be asked")
        raise Unreachable(f"the launcher of run {target.run_id} does not answer, and {unreached}")
    warn_of_failures(seen)
    if not (latest := seen.latest_handover(target.options)):
        return None
    about, answer = (
        outline(target.run_id, seen, target.options),
        remote_view.answer(latest[0], seen.sightings, question),
    )
    if about["attended"]:
        told = f"the hosts answered; the launcher is on {about['launcher_host']}"
    elif about["outcome"] == "running":
        told = f"the job goes on without a launcher. To take it over: launch attach {target.run_id}"
    else:
        told = f"the job has ended without a launcher. To get its verdict: launch attach {target.run_id}"
    phase = "running" if about["outcome"] == "running" else None
    return (
        about | answer | {"phase": phase, "summary": "\n".join(filter(None, [told, answer.get("summary")]))}
    )


def listed_dialers(parsed: argparse.Namespace, options: Options) -> list[Dialer]:
    return [make_dialer(host, options) for host in load_hosts(parsed.resources, options.access)]


def list_runs(parsed: argparse.Namespace) -> tuple[list[dict[str, Any]], list[tuple[Host, HostError]]]:
    """This user's runs on the hosts of --resources, oldest first, and the hosts that could not be asked."""
    options = shared.read_options(parsed, [])
    seen = asyncio.run(takeover.survey(listed_dialers(parsed, options), p.Query("")))
    warn_of_failures(seen)
    outlines = [outline(run, Survey(sightings, []), options) for run, sightings in seen.runs.items()]
    return sorted(outlines, key=lambda each: each["started"] or float("inf")), seen.failures


def outline(run_id: str, seen: Survey, own: Options) -> dict[str, Any]:
    """What `launch status` lists of a run, as far as its hosts know it."""
    latest = seen.latest_handover(own)
    handover, first = (
        latest[0] if latest else None,
        max(seen.sightings, key=lambda each: each.found.epoch).found,
    )
    command = handover.spec.options.command if handover else None
    return {
        "run_id": run_id,
        "started": handover.spec.started if handover else None,
        "command": [command.target, *command.args] if command else [],
        "launcher_host": first.launcher_host,
        "launcher_pid": None,
        "name": handover.spec.options.name if handover else None,
        "outcome": "running" if any(map(takeover.is_live, seen.sightings)) else "launcher-lost",
        "world_size": handover.plan.world_size if handover else None,
        "folder": None,
        "slurm_job": None,
        "hosts": sorted({each.dialer.host.label for each in seen.sightings}),
        "attended": None
        if first.state == "other-version"
        else any(map(takeover.is_attended, seen.sightings)),
    }


def warn_of_failures(seen: Survey) -> None:
    if seen.failures:
        terminal.say(str(hosts_error(seen.failures, "could not be asked")), "warning")


def _identify(prefix: str, dialers: list[Dialer], options: Options) -> str:
    """The one run on these hosts that fits. Live ones come before those that only wait to be fetched."""
    if re.fullmatch("[0-9a-f]{10}", prefix):
        return prefix
    seen = asyncio.run(takeover.survey(dialers, p.Query(prefix)))
    runs = {run: each for run, each in seen.runs.items() if any(map(takeover.is_live, each))} or seen.runs
    if len(runs) > 1:
        commands = {run: outline(run, Survey(each, []), options)["command"] for run, each in runs.items()}
        lines = [wording.clip(f"{run}  {shlex.join(command)}", 76) for run, command in commands.items()]
        raise Refused("\n  ".join([f"{len(runs)} runs are on these hosts; name one", *lines]))
    if not runs and seen.failures:
        raise hosts_error(seen.failures, "could not be asked")
    if not runs:
        which = f"run {prefix}" if prefix else "run of yours"
        raise Refused(f"there is no {which} on these hosts\n  `launch status` lists the runs recorded here.")
    return next(iter(runs))
