"""`launch fetch`."""

import argparse
import asyncio
import os
import sys
import time
from typing import NamedTuple

from launcher import protocol as p
from launcher import wording
from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.parser import Parser, add_access_options
from launcher.client import cleanup
from launcher.common import debuglog
from launcher.errors import EXIT_UNREACHABLE, LaunchError, Refused
from launcher.hosts.dialing import load_hosts, make_dialer
from launcher.hosts.pool import hosts_error
from launcher.hosts.remote_files import open_files
from launcher.hosts.syncing import fetched_files
from launcher.planning.hosts import Host
from launcher.record.runs import RUN_ID, NoSuchRun, Run, all_runs, find_run
from launcher.render.table import bar
from launcher.transfer.destination import Destination
from launcher.transfer.fetching import STORE, Fetch, FetchPlan, Wanted, knows_the_newest, plan_fetch
from launcher.transfer.mover import local_files
from launcher.transfer.share.store import Store
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError

_DESCRIPTION = """\
Bring a job's files from its hosts to this machine: each PATH, or else all that
the run wrote in the job's folder. A broken transfer is resumed."""
_BAR_WIDTH = 20
_TRIES = 4
_HOSTS_AT_ONCE = 16

Failures = list[tuple[Host, HostError]]


class _Source(NamedTuple):
    dialer: Dialer
    folder: str
    request: p.ListResults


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
    store = Store.of_run(run.folder.path)
    line = store.load()
    sources = _sources(run, parsed, paths, may_be_none=bool(store.blobs))
    results, failures = asyncio.run(_list(sources))
    is_complete = bool(sources) and not failures
    if line and is_complete and (parsed.host or not knows_the_newest(line, bool(run.launcher_is_alive))):
        line = None
    plan = plan_fetch(run.id, paths, results, line, store, is_complete)
    if paths == parsed.paths and len(paths) > 1 and paths[0] not in plan.found:
        if failures:  # it may be a file on one of those, or a mistyped run
            raise hosts_error(failures, "could not be read")
        raise Refused(
            f"{paths[0]} is neither a run nor a file of run {run.id}\n  `launch status` lists the runs."
        )
    destination, progress = Destination(parsed.to, parsed.force), _Progress()
    fetch, was_live = Fetch(destination, progress.show), not run.is_over
    try:
        failures += asyncio.run(_bring(fetch, plan, sources, store))
        destination.remove_old_parts(list(fetch.fetched))
    except OSError as error:
        raise LaunchError(f"cannot write here: {error}\n  Mend that, and run it again to resume.") from None
    finally:
        progress.clear()
        _note_as_fetched([destination.path_of(name) for name in fetch.fetched], run, was_live)
    return _conclude(fetch, plan, failures, paths, parsed.to)


def _run_and_paths(words: list[str]) -> tuple[Run, list[str]]:
    if "" in words:
        raise Refused("RUN or PATH is empty\n  Give it a value, or leave it out.")
    if not words:
        return find_run(None), []
    try:
        return find_run(words[0]), words[1:]
    except NoSuchRun:
        if RUN_ID.fullmatch(words[0]):
            raise
    return find_run(None), words


def _sources(run: Run, parsed: argparse.Namespace, paths: list[str], may_be_none: bool) -> list[_Source]:
    """The last attempt's first host comes first."""
    options = shared.read_options(parsed, [])
    listed = {host.name: host for host in load_hosts(parsed.resources)} if parsed.resources else {}
    entries = {each.name: each for each in run.about.hosts}
    if parsed.host and parsed.host not in (*entries, run.about.launcher_host):
        raise Refused(f"run {run.id} had no host {parsed.host}\n  Its hosts: {wording.some(list(entries))}")
    ended = run.last_written
    later_runs = [each for each in all_runs() if each.about.started > ended]
    order = [host.name for host in plan.hosts] if (plan := run.plan()) else []
    sources = {}
    for dialer in cleanup.recorded_dialers(run, options):
        host = dialer.host
        name = host.name if host.name in entries else "localhost"
        if host.name in listed:
            dialer = make_dialer(listed[host.name], cleanup.as_recorded(run, options))
        folder, since = _tenancy(run, name, host.label)
        if folder and parsed.host in (None, host.name):
            later = [_tenancy(each, name, host.label) for each in later_runs]
            until = min((begin for place, begin in later if place == folder), default=None)
            sources[[*order, name].index(name), host.label] = _Source(
                dialer, folder, p.ListResults(paths, run.id, since, until)
            )
    if sources or may_be_none:
        return [sources[key] for key in sorted(sources)]
    if any(each.slurm and each.folder for each in entries.values()):
        remedy = "If you may log in to them, add --transport openssh."
        raise Refused(f"Slurm job {run.slurm_name} is over, so srun cannot reach its nodes\n  {remedy}")
    raise Refused(f"no folder on the hosts is on record for run {run.id}\n  Copy its files with scp.")


def _tenancy(run: Run, name: str, label: str) -> tuple[str | None, float]:
    """A run's folder on one host, and from when on, by that host's clock, files there may be its own."""
    synced = run.about.synced.get(label)
    entry = next((each for each in run.about.hosts if each.name == name), None)
    if entry is None or entry.since is None:
        return synced, run.about.started
    return entry.folder or synced, entry.since


async def _list(sources: list[_Source]) -> tuple[dict[str, p.Results], Failures]:
    turns = asyncio.Semaphore(_HOSTS_AT_ONCE)

    async def list_one(source: _Source) -> p.Results | HostError:
        try:
            async with turns, open_files(source.dialer, source.folder) as files:
                return await files.ask(source.request, p.Results)
        except HostError as error:
            return error

    answers = list(zip(sources, await asyncio.gather(*map(list_one, sources)), strict=True))
    results = {source.dialer.host.label: each for source, each in answers if isinstance(each, p.Results)}
    return results, [(source.dialer.host, each) for source, each in answers if isinstance(each, HostError)]


async def _bring(fetch: Fetch, plan: FetchPlan, sources: list[_Source], store: Store) -> Failures:
    failures: Failures = []
    for source in sources:
        try:
            await _from_host(fetch, source, plan.sources.get(source.dialer.host.label, []))
        except HostError as error:
            failures.append((source.dialer.host, error))
    if wanted := plan.sources.get(STORE):
        terminal.say(
            f"taking {wording.some([each.name for each in wanted], 3)} from the copy that --share has kept"
        )
        try:
            async with local_files(store.path) as files:
                await fetch.take(STORE, wanted, files)
        except HostError as error:
            raise LaunchError(f"cannot read {store.path}: {error}\n  {error.remedy}") from None
    return failures


async def _from_host(fetch: Fetch, source: _Source, wanted: list[Wanted]) -> None:
    """Dials again after a broken connection, for as long as that brings anything. Raises HostError or OSError."""
    tries_left = _TRIES
    while wanted and tries_left:
        received = fetch.received
        try:
            async with open_files(source.dialer, source.folder) as files:
                if await fetch.take(source.dialer.host.label, wanted, files):
                    return
            tries_left = min(tries_left - 1, 1)  # a part from an earlier try may have been damaged
        except HostError as error:
            tries_left = _TRIES - 1 if fetch.received > received else tries_left - 1
            if error.reached or not tries_left:
                raise
            await asyncio.sleep(1)


def _note_as_fetched(paths: list[str], run: Run, was_live: bool) -> None:
    """A run that was live may have gone on to write newer versions. Otherwise only later runs can."""
    if paths:
        with debuglog.suppress(OSError):  # then --sync takes them for edits, and sets the job's aside
            fetched_files().add(paths, run.about.started + (0 if was_live else 1e-3))


def _conclude(fetch: Fetch, plan: FetchPlan, failures: Failures, paths: list[str], folder: str) -> int:
    for host, others in plan.other_versions.items():
        remedy = f"To get that: --host {host} --to DIR"
        terminal.say(f"{host} has another {wording.some(others)}\n  {remedy}", "warning")
    errors = [f"{name} was not fetched: {why}" for name, why in list(fetch.problems.items())[:20]]
    if len(fetch.problems) > 20:
        errors.append(f"and {len(fetch.problems) - 20:,} more")
    left_out = [
        (plan.later, "a later run wrote it", "Fetch it from that run."),
        (plan.not_whole, "it is no part of a whole save", "To get it as it is, name its host with --host."),
    ]
    if asked_for := plan.synced.intersection(map(os.path.normpath, paths)):
        left_out.append((asked_for, "it is your own, as --sync sent it", "No job has changed it."))
    for names, reason, remedy in left_out:
        text = f"left out, since {reason}: {wording.some(sorted(names))}\n  {remedy}"
        if (names and paths and not (fetch.fetched or fetch.present)) or names.intersection(paths):
            errors.append(text)
        elif names:
            terminal.say(text, "warning")
    if plan.being_written:
        busy = wording.some(sorted(plan.being_written))
        errors.append(
            f"not fetched, since it is being written: {busy}\n  Try again when the job has closed it."
        )
    if fetch.in_the_way:
        yours = wording.some(sorted(fetch.in_the_way))
        errors.append(f"not fetched, since yours differs: {yours}\n  Pass --force to overwrite, or --to DIR.")
    if failures:
        errors.append(str(hosts_error(failures, "could not be read")))
    elif missing := [path for path in paths if path not in plan.found]:
        errors.append(f"no host has {wording.some(missing)}\n  Paths begin at the job's folder.")
    size = wording.size(sum(fetch.fetched.values()))
    fetched = f"fetched {wording.count(len(fetch.fetched), 'file')} ({size}) into {os.path.abspath(folder)}"
    present = f"; {wording.count(len(fetch.present), 'file')} here already" if fetch.present else ""
    terminal.say((fetched if fetch.fetched else "fetched nothing") + present)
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
            sys.stderr.write(f"\r[{bar(done / total, _BAR_WIDTH, '# ')}] {wording.printable(text)}\x1b[K")
            sys.stderr.flush()
        else:
            terminal.say(text.strip())

    def clear(self) -> None:
        if self._is_live:
            sys.stderr.write("\r\x1b[K")
