"""`launch prune --copies`."""

import argparse
import asyncio

from launcher import protocol as p
from launcher import wording
from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.client.on_hosts import listed_dialers
from launcher.errors import Refused
from launcher.hosts import oneshot
from launcher.hosts.pool import hosts_error
from launcher.hosts.syncing import live_runs
from launcher.transport.stream import HostError

_PATIENCE = 1800.0


def prune_copies(parsed: argparse.Namespace) -> int:
    root, parsed.sync_dir = parsed.sync_dir, None
    if root is not None and not root.startswith(("/", "~")):
        raise Refused("--sync-dir is a place on the hosts\n  Begin it with / or ~.")
    request = p.PruneCopies(root, parsed.older_than, parsed.force, parsed.dry_run, live_runs())
    dialers = listed_dialers(parsed.resources, shared.read_options(parsed, []))

    async def ask_all() -> list[p.Message | BaseException]:
        asking = (oneshot.ask(dialer, request, _PATIENCE) for dialer in dialers)
        return await asyncio.gather(*asking, return_exceptions=True)

    removed, kept, failures, code = [], [], [], 0
    for dialer, answer in zip(dialers, asyncio.run(ask_all()), strict=True):
        if isinstance(answer, HostError):
            failures.append((dialer.host, answer))
        elif isinstance(answer, BaseException):
            raise answer
        elif isinstance(answer, p.Pruned):
            removed += [(dialer.host.label, *each) for each in answer.removed]
            kept += [(dialer.host.label, *each) for each in answer.kept]
            for error in answer.errors:
                terminal.say(f"{dialer.host.label}: {error}", "error")
                code = 1
    _show("would remove" if parsed.dry_run else "removed", removed)
    if kept:
        _show("kept", kept)
        terminal.show(
            "  Those may hold the only copy of a job's files. Fetch what you need, then pass --force."
        )
    if failures:
        raise hosts_error(failures, "could not be asked")
    return code


def _show(verb: str, copies: list[tuple[str, str, int]]) -> None:
    terminal.show(f"{verb} {wording.count(len(copies), 'old copy', 'old copies')}")
    for host, folder, size in copies:
        terminal.show(f"  {host}:{folder} ({wording.size(size)})")
