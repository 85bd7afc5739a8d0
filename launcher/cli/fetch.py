"""`launch fetch`."""

import argparse
import asyncio
import os
import re
import sys
import time
from typing import Any

from launcher import protocol as p
from launcher import wording
from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.parser import Parser, add_access_options
from launcher.common import debuglog
from launcher.errors import EXIT_UNREACHABLE, LaunchError, Refused
from launcher.planning.hosts import Host
from launcher.record.runs import Run, find_run
from launcher.supervisor import cleanup
from launcher.supervisor.files.destination import Destination
from launcher.supervisor.files.fetching import Fetch, Tally
from launcher.supervisor.files.store import Store
from launcher.supervisor.hosts import load_hosts, make_dialer
from launcher.supervisor.pool import hosts_error
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError

_DESCRIPTION = """\
Bring a job's files from its hosts to this machine: each PATH, or else all that
was written in the job's folder since it began. A broken transfer is resumed."""
_BAR = 20


def main(words: list[str]) -> int:
    parser = Parser("launch fetch", _DESCRIPTION, usage="launch fetch [RUN] [PATH...] [OPTIONS]")
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help="a file, folder or pattern, from the job's folder")
    add("--to", default=".", metavar="DIR", help="put them here (default: this folder)")
    add("--host", metavar="NAME", help="only from this host")
    add("--force", action="store_true", help="overwrite local files that differ")
    add_access_options(parser, "reach the hosts as this file says")
    parsed = parser.parse_intermixed_args(words)
    run, paths = _run_and_paths(parsed.paths)
    if not parsed.to or (os.path.lexists(parsed.to) and not os.path.isdir(parsed.to)):
        raise Refused(f"--to {parsed.to!r} is not a folder\n  Name one; it is made if it does not exist.")
    destination, progress = Destination(parsed.to, parsed.force), _Progress()
    fetch = Fetch(destination, progress.show)
    try:
        failures = asyncio.run(_fetch(fetch, run, _sources(run, parsed), paths))
        destination.remove_old_parts(fetch.tally.fetched)
    except OSError as error:
        raise LaunchError(f"cannot write here: {error}\n  Mend that, and run it again to resume.") from None
    finally:
        progress.clear()
    return _conclude(fetch.tally, failures, paths, parsed.to)


def _run_and_paths(words: list[str]) -> tuple[Run, list[str]]:
    if "" in words:
        raise Refused("RUN or PATH is empty\n  Give it a value, or leave it out.")
    with debuglog.suppress(Refused):
        if words:
            return find_run(words[0]), words[1:]
    return find_run(words.pop(0) if words and re.fullmatch("[0-9a-f]{10}", words[0]) else None), words


def _sources(run: Run, parsed: argparse.Namespace) -> list[tuple[Dialer, dict[str, Any]]]:
    """Each host with its entry in run.json, the last attempt's first host first."""
    options = shared.read_options(parsed, [])
    listed = {host.name: host for host in load_hosts(parsed.resources)} if parsed.resources else {}
    entries = {each["name"]: each for each in run.about["hosts"]}
    sources = []
    for dialer in cleanup.recorded_dialers(run, options):
        host = dialer.host
        entry = entries.get(host.name) or entries["localhost"]
        if host.name in listed:
            dialer = make_dialer(listed[host.name], cleanup.as_recorded(run, options))
        if (folder := entry.get("folder") or run.about["synced"].get(host.label)) and parsed.host in (
            None,
            host.name,
        ):
            sources.append((dialer, {"since": run.about["started"], **entry, "folder": folder}))
    if not sources and not Store(run.folder).files():
        names = wording.some(list(entries))
        if parsed.host and parsed.host not in entries:
            raise Refused(f"run {run.id} had no host {parsed.host}\n  Its hosts: {names}")
        if any(each["slurm"] and each.get("folder") for each in entries.values()):
            remedy = "If you may log in to them, add --transport openssh."
            raise Refused(f"Slurm job {run.slurm_name} is over, so srun cannot reach its nodes\n  {remedy}")
        raise Refused(f"no folder on the hosts is on record for run {run.id}\n  Copy its files with scp.")
    order = [host.name for host in plan.hosts] if (plan := run.plan()) else []
    return sorted(sources, key=lambda each: [*order, each[1]["name"]].index(each[1]["name"]))


async def _fetch(
    fetch: Fetch, run: Run, sources: list[tuple[Dialer, dict[str, Any]]], paths: list[str]
) -> list[tuple[Host, HostError]]:
    failures: list[tuple[Host, HostError]] = []
    if not sources:
        await _from_the_store(fetch, run, paths)
    for number, (dialer, entry) in enumerate(sources):
        request = p.ListFiles(paths) if paths else p.ListFiles(["."], entry["since"])
        try:
            await fetch.from_host(dialer, entry["folder"], request)
        except HostError as error:
            failures.append((dialer.host, error))
            if number == 0:
                await _from_the_store(fetch, run, paths)
    return failures


async def _from_the_store(fetch: Fetch, run: Run, paths: list[str]) -> None:
    """What --share has kept of rank 0's host."""

    def askers(entry: p.FileEntry) -> list[str]:
        return [path for path in paths if f"{entry['path']}/".startswith(f"{os.path.normpath(path)}/")]

    store = Store(run.folder)
    if files := [entry for entry in store.files() if askers(entry) or not paths]:
        terminal.say("taking the copy that --share has kept of rank 0's host")
        fetch.tally.found.update(path for entry in files for path in askers(entry))
        await fetch.take("the launcher's copy", files, store.read)


def _conclude(tally: Tally, failures: list[tuple[Host, HostError]], paths: list[str], folder: str) -> int:
    for host, names in tally.other_versions.items():
        if names:
            terminal.say(
                f"{host} has another {wording.some(names)}\n  To get that: --host {host} --to DIR", "warning"
            )
    errors = [f"{name} was not fetched: {why}" for name, why in list(tally.problems.items())[:20]]
    errors += [f"and {len(tally.problems) - 20:,} more"] * (len(tally.problems) > 20)
    if tally.in_the_way:
        yours = wording.some(sorted(tally.in_the_way))
        errors.append(f"not fetched, since yours differs: {yours}\n  Pass --force to overwrite, or --to DIR.")
    if failures:
        errors.append(str(hosts_error(failures, "could not be read")))
    elif missing := [path for path in paths if path not in tally.found]:
        errors.append(f"no host has {wording.some(missing)}\n  Paths begin at the job's folder.")
    size = wording.size(sum(each["size"] for each in tally.fetched))
    fetched = f"fetched {wording.count(len(tally.fetched), 'file')} ({size}) into {os.path.abspath(folder)}"
    present = f"; {wording.count(len(tally.present), 'file')} here already" if tally.present else ""
    terminal.say((fetched if tally.fetched else "fetched nothing") + present)
    for error in errors:
        terminal.say(error, "error")
    return EXIT_UNREACHABLE if any(not error.reached for _, error in failures) else int(bool(errors))


class _Progress:
    """A bar on a terminal, and a line now and then elsewhere."""

    def __init__(self) -> None:
        self._is_live = sys.stderr.isatty()
        self._interval = 0.2 if self._is_live else 10.0
        self._due = time.monotonic() + min(1.0, self._interval)

    def show(self, source: str, done: int, total: int) -> None:
        if (now := time.monotonic()) < self._due or not total:
            return
        self._due = now + self._interval
        text = f"{done / total:4.0%}  {wording.size(done)} of {wording.size(total)} from {wording.clip(source, 20)}"
        if self._is_live:
            sys.stderr.write(f"\r[{'#' * (_BAR * done // total):{_BAR}}] {wording.printable(text)}\x1b[K")
            sys.stderr.flush()
        else:
            terminal.say(text.strip())

    def clear(self) -> None:
        if self._is_live:
            sys.stderr.write("\r\x1b[K")
