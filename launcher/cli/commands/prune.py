"""`launch prune`."""

import time

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import Parser, add_access_options
from launcher.errors import Refused
from launcher.options import values
from launcher.record.runs import Run, all_runs, forget_vanished_runs
from launcher.transfer.share.store import Store

_DESCRIPTION = """\
Remove the folders of runs that ended long ago. A live run is never removed,
and a folder that was named with --run-dir is only taken off the list."""


def main(words: list[str]) -> int:
    parser = Parser("launch prune", _DESCRIPTION, usage="launch prune [OPTIONS]")
    add = parser.add_argument
    add("--older-than", type=values.age, default="30d", metavar="AGE", help="such as 12h, 7d or 0 (30d)")
    add("--force", action="store_true", help="also what may be the only copy of a file")
    add("--dry-run", action="store_true", help="list them, and remove none")
    add("--copies", action="store_true", help="not runs, but the copies that --sync made on hosts")
    add("--sync-dir", metavar="DIR", help="with --copies: where they are kept")
    add_access_options(parser, "with --copies: these hosts (default: this machine)")
    parsed = parser.parse_args(words)
    if parsed.copies:
        from launcher.cli.commands.prune_copies import prune_copies

        return prune_copies(parsed)
    if parsed.resources or parsed.sync_dir:
        raise Refused("--resources and --sync-dir go with --copies\n  Add it.")
    before = time.time() - parsed.older_than
    runs = all_runs()
    old = [run for run in runs if run.is_over and run.last_written <= before]
    # The folder is how `launch cleanup` finds the run's hosts.
    unclean = [run.id for run in old if run.needs_cleanup and not parsed.force]
    keeping = (
        [] if parsed.force else _keeping_checkpoints([run for run in old if run.id not in unclean], runs)
    )
    removed, failed = 0, False
    for run in [run for run in old if run.id not in (*unclean, *keeping)]:
        try:
            terminal.show(f"{run.id}  {run.outcome}") if parsed.dry_run else run.remove()
            removed += 1
        except OSError as error:
            terminal.say(f"cannot remove {run.folder.path}: {error.strerror or error}", "error")
            failed = True
    if not parsed.dry_run:
        forget_vanished_runs()
    verb = "would remove" if parsed.dry_run else "removed"
    age = f" older than {wording.duration(parsed.older_than)}" if parsed.older_than else ""
    terminal.show(f"{verb} {wording.count(removed, 'run')}{age}")
    if unclean:
        terminal.show(
            f"kept {wording.some(unclean)}, which may have left processes behind\n"
            "  Run `launch cleanup` first, or pass --force."
        )
    if keeping:
        terminal.show(
            f"kept {wording.some(keeping)}, which may hold the only copy of a checkpoint that --share has kept\n"
            "  Fetch what you need, then pass --force."
        )
    return int(failed)


def _keeping_checkpoints(old: list[Run], runs: list[Run]) -> list[str]:
    """Those of the old runs that have a copy from --share which no later run has taken over."""
    keeping, in_later_runs = [], set[str]()
    for run in reversed(runs):
        store = Store.of_run(run.folder.path)
        store.load()
        if run in old and not store.blobs <= in_later_runs:
            keeping.append(run.id)
        in_later_runs |= store.blobs
    return keeping
