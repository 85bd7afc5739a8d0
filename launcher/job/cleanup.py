"""Ending dead runs' leftovers on many hosts at once."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from launcher.common import protocol as p
from launcher.job import errands
from launcher.job.hosts import make_dialer
from launcher.job.options import Options
from launcher.plan.hosts import Host
from launcher.record.runs import Run
from launcher.transport.dialer import Access, Dialer
from launcher.transport.stream import HostError


@dataclass(frozen=True)
class Outcome:
    processes: list[tuple[Host, p.ProcessInfo]]
    failures: list[tuple[Host, HostError]]
    hosts: int


def recorded_dialers(run: Run, options: Options) -> list[Dialer]:
    """The run's hosts, reached as the run reached them unless the options say otherwise."""
    about, given = run.about, options.access
    transport = about["transport"] if given.transport == "auto" else given.transport
    options = replace(options, access=Access(transport, given.ssh_config or about["ssh_config"]))
    dialers = []
    for each in about["hosts"]:
        host = Host(
            each["name"], each["user"], each["port"], settings={"python": options.python or each["python"]}
        )
        if not run.launched_here and host.name.lower() in ("localhost", "127.0.0.1", "::1"):
            host = replace(host, name=about["launcher_host"])
        dialers.append(make_dialer(host, options))
    return dialers


def needs_cleanup(run: Run) -> bool:
    if run.launcher_is_alive or run.folder.read("cleaned.json"):
        return False
    return not (run.folder.read("report.json") or {}).get("clean")


def mark_cleaned(run: Run) -> None:
    """So that a later `launch cleanup` does not call on its hosts for ever."""
    run.folder.write("cleaned.json", json.dumps({"format": 1}).encode())


async def clean_hosts(dialers: Sequence[Dialer], request: p.Cleanup) -> Outcome:
    distinct: dict[object, Dialer] = {}
    for dialer in dialers:
        distinct.setdefault(None if dialer.is_local else (dialer.host.label.lower(), dialer.access), dialer)
    results = await asyncio.gather(
        *(errands.clean(d, request) for d in distinct.values()), return_exceptions=True
    )
    found: dict[object, tuple[Host, p.ProcessInfo]] = {}
    failures = []
    for dialer, result in zip(distinct.values(), results, strict=True):
        if isinstance(result, HostError):
            failures.append((dialer.host, result))
        elif isinstance(result, BaseException):
            raise result
        else:  # two names may lead to one machine
            found = {(result.machine, each["pid"]): (dialer.host, each) for each in result.processes} | found
    return Outcome(
        sorted(found.values(), key=lambda row: (row[0].label, row[1]["pid"])), failures, len(distinct)
    )
