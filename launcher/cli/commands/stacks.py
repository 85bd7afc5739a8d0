"""`launch stacks`."""

from typing import Any

from launcher import wording
from launcher.cli import terminal
from launcher.cli.handles import open_handle
from launcher.cli.parser import live_run_parser
from launcher.diagnosis.evidence import RankSnapshot
from launcher.diagnosis.frames import Stack
from launcher.diagnosis.surroundings import Awaited, BlockedOn
from launcher.render.jobs import describe_jobs
from launcher.render.stacks import folded_stacks, group_by, other_stacks
from launcher.supervisor.services.requests import StacksRequest


def main(words: list[str]) -> int:
    parser = live_run_parser("stacks", "Show every rank's Python stack now, and what it waits for.")
    parser.add_argument("--all", action="store_true", help="add the other threads, and child processes")
    parser.add_argument("--native", action="store_true", help="add C frames; only this pauses the workers")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parsed = parser.parse_args(words)
    request = StacksRequest(with_others=parsed.all, with_native=parsed.native)
    run_id, snapshots, jobs = open_handle(parsed, parsed.run).stacks(request)
    if parsed.json:
        ranks = [_rank(each, parsed.all, parsed.native) for each in snapshots.values()]
        terminal.show_json({"run_id": run_id, "ranks": ranks, "jobs": jobs})
    else:
        lines = folded_stacks(snapshots, brief=False) + other_stacks(snapshots)
        if jobs:
            lines.insert(0, describe_jobs(jobs))
        terminal.show("\n".join(lines) or f"run {run_id} has no running rank at the moment")
    for reason, affected in group_by({rank: each.surroundings.unread for rank, each in snapshots.items()}):
        if reason and request.extras:
            terminal.say(f"not all of {wording.ranks(affected)} is shown, since {reason}", "warning")
    return 0


def _rank(snapshot: RankSnapshot, with_others: bool, with_native: bool) -> dict[str, Any]:
    around = snapshot.surroundings
    rank = {
        "rank": snapshot.rank,
        "activity": None if snapshot.source == "unheard" else snapshot.activity,
        "stack": _stack(snapshot.stack or ()),
        "blocked_on": _blocked_on(around.blocked_on),
        "waits_for": [
            {**_other(link), "guess": link.is_guess, "among_others": link.has_others} for link in around.chain
        ],
    }
    if with_others:
        rank["others"] = [_other(each) for each in around.others]
    if with_native:
        rank["native_stack"] = _stack(around.native)
    return rank


def _other(other: Awaited) -> dict[str, Any]:
    return {
        "kind": "thread" if other.is_thread else "process",
        "name": other.name,
        "pid": other.pid,
        "activity": other.activity or None,
        "stack": _stack(other.stack),
        "blocked_on": _blocked_on(other.blocked_on),
    }


def _blocked_on(what: BlockedOn | None) -> dict[str, Any] | None:
    if what is None:
        return None
    return {"action": what.action, "kind": what.kind, "name": what.name, "holder_pid": what.holder_pid}


def _stack(stack: Stack) -> list[dict[str, Any]]:
    return [{"file": frame.file, "line": frame.line, "function": frame.function} for frame in stack]
