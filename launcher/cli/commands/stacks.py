"""`launch stacks`."""

from typing import Any

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import live_run_parser
from launcher.client import live
from launcher.diagnosis import checked
from launcher.diagnosis.evidence import RankSnapshot
from launcher.diagnosis.frames import Stack
from launcher.diagnosis.surroundings import Awaited, BlockedOn
from launcher.errors import Refused
from launcher.render.stacks import folded_stacks, group_by, other_stacks

_PATIENCE = 30.0  # py-spy may have to reach the hosts first


def main(words: list[str]) -> int:
    parser = live_run_parser("stacks", "Show every rank's Python stack now, and what it waits for.")
    parser.add_argument("--all", action="store_true", help="add the other threads, and child processes")
    parser.add_argument("--native", action="store_true", help="add C frames; only this pauses the workers")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parsed = parser.parse_args(words)
    run = live.recorded_run(parsed)
    wishes = ["all"] * parsed.all + ["native"] * parsed.native
    question, run_id = " ".join(["stacks", *wishes]), run.id if run else ""
    answer = live.ask(run, _PATIENCE, ask=question) if run else None
    if answer is None and live.should_ask_hosts(parsed, run):
        from launcher.cli import hosts

        target = hosts.on_hosts(parsed, run)
        answer, run_id = hosts.ask(target, question), target.run_id
    if answer is None and run and run.outcome == "requeued":
        raise Refused(
            f"run {run_id} waits in Slurm's queue, so it has no stacks\n  See `squeue -j {run.slurm_job}`."
        )
    if answer is None or answer.get("outcome", "running") != "running":
        raise Refused(f"run {run_id} is over, so it has no stacks\n  See `launch report {run_id}`.")
    if "snapshots" not in answer:
        raise Refused(f"run {run_id} was started by an older launcher\n  Leave out --all and --native.")
    snapshots = {each.rank: each for each in (checked.read(RankSnapshot, s) for s in answer["snapshots"])}
    if parsed.json:
        ranks = [_rank(each, parsed.all, parsed.native) for each in snapshots.values()]
        terminal.show_json({"run_id": run_id, "ranks": ranks})
    else:
        lines = folded_stacks(snapshots, brief=False) + other_stacks(snapshots)
        terminal.show("\n".join(lines) or f"run {run_id} has no worker at the moment")
    for reason, affected in group_by({rank: each.surroundings.unread for rank, each in snapshots.items()}):
        if reason and wishes:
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
