"""`launch cleanup`."""

import asyncio
import os
import re

from launcher import wording
from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.parser import Parser, add_access_options
from launcher.client import cleanup
from launcher.common import debuglog
from launcher.errors import EXIT_UNREACHABLE
from launcher.hosts.dialing import load_hosts, make_dialer
from launcher.hosts.pool import hosts_error
from launcher.options.values import seconds
from launcher.planning.hosts import Host
from launcher.protocol import LIVE, Cleanup
from launcher.record.runs import Run, all_runs, find_run

_DESCRIPTION = """\
Find and end your processes that dead runs left behind. With no arguments:
on this machine, and on the hosts of recorded runs that did not end cleanly.
A live run is spared unless it is named."""


def main(words: list[str]) -> int:
    parser = Parser("launch cleanup", _DESCRIPTION, usage="launch cleanup [RUN] [OPTIONS]")
    parser.add_argument("run", nargs="?", metavar="RUN", help="only this run: an id, its prefix or a folder")
    parser.add_argument("--dry-run", action="store_true", help="list them, and end none")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--grace", type=seconds, default=5.0, metavar="TIME", help="from SIGTERM to SIGKILL (5s)"
    )
    add_access_options(parser, "clean these hosts")
    parsed = parser.parse_args(words)
    options = shared.read_options(parsed, [])

    run_id, runs = _chosen(parsed.run)
    if parsed.resources:
        runs, dialers = (
            [],
            [make_dialer(host, options) for host in load_hosts(parsed.resources, options.access)],
        )
    else:
        dialers = [make_dialer(Host("localhost"), options)]
        dialers += [dialer for run in runs for dialer in cleanup.recorded_dialers(run, options)]
    outcome = asyncio.run(cleanup.clean_hosts(dialers, Cleanup(run_id, parsed.dry_run, parsed.grace)))

    unreached = {host.label for host, _ in outcome.failures}
    unfinished = {
        each["run"] for _, each in outcome.processes if each["state"] == "survived" or each["reason"] == LIVE
    }
    for run in [] if parsed.dry_run else runs:
        hosts = {dialer.host.label for dialer in cleanup.recorded_dialers(run, options)}
        if run.id not in unfinished and not hosts & unreached and run.launcher_is_alive is False:
            with debuglog.suppress(OSError):
                run.mark_cleaned()
    (_show_json if parsed.json else _show)(outcome)
    if outcome.failures:
        terminal.say(str(hosts_error(outcome.failures, "could not be checked")), "error")
        return EXIT_UNREACHABLE
    return int(any(each["state"] == "survived" for _, each in outcome.processes))


def _chosen(name: str | None) -> tuple[str | None, list[Run]]:
    if name is None:
        return None, [run for run in all_runs() if run.needs_cleanup]
    if re.fullmatch("[0-9a-f]{10}", name) and not os.path.exists(name):
        return name, [run for run in all_runs() if run.id == name]  # its folder may be gone, or elsewhere
    run = find_run(name)
    return run.id, [run]


def _show_json(outcome: cleanup.Outcome) -> None:
    rows = [{"host": host.name, **each} for host, each in outcome.processes]
    terminal.show_json(
        {
            "processes": [row for row in rows if row["state"] != "spared"],
            "spared": [row for row in rows if row["state"] == "spared"],
            "unreachable": [
                {"host": host.name, "problem": error.problem} for host, error in outcome.failures
            ],
        }
    )


def _show(outcome: cleanup.Outcome) -> None:
    targets = [(host, each) for host, each in outcome.processes if each["state"] != "spared"]
    if targets:
        terminal.show_table(
            ["host", "pid", "run", "rank", "age", "GPU", "state", "command"],
            [
                (
                    h.label,
                    p["pid"],
                    p["run"],
                    _dash(p["rank"]),
                    wording.duration(p["age"]),
                    _dash(p["gpu"]),
                    p["state"],
                    p["command"],
                )
                for h, p in targets
            ],
        )
    spared: dict[tuple[str, str | None, str], list[str]] = {}
    for host, each in outcome.processes:
        if each["state"] == "spared":
            spared.setdefault((host.label, each["run"], each["reason"]), []).append(str(each["pid"]))
    for (label, run, reason), pids in spared.items():
        terminal.show(f"spared on {label}: pid {wording.some(pids)} of run {run} ({reason})")
    states = [each["state"] for _, each in targets]
    where = f"on {wording.count(outcome.hosts - len(outcome.failures), 'host')}"
    found = wording.count(len(states), "process", "processes")
    if not states:
        terminal.show(f"nothing to clean up {where}")
    elif "leftover" in states:
        terminal.show(f"{found} would be ended {where}")
    elif "survived" in states:
        terminal.show(
            f"{states.count('survived')} of {found} outlived SIGKILL: stuck in a driver or on a file system?"
        )
    else:
        terminal.show(f"{found} ended {where}, and confirmed gone")


def _dash(value: object) -> object:
    return "-" if value is None else value
