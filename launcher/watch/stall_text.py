"""A stall in words."""

from collections.abc import Mapping
from typing import Any

from launcher import wording
from launcher.planning.model import Plan
from launcher.watch import stacks
from launcher.watch.stall import Snapshot, Stall, Wait

_MOST_ROWS = 5
_ADVICE = {
    "exited": "A rank that has exited cannot arrive. Look for an early return, or unequal numbers of batches.",
    "mismatch": "These operations can never meet. Look for a branch that only some ranks take.",
    "cycle": "These ranks wait for each other. Check the order of their calls.",
    "stuck": "Every rank has entered it, so the transfer is very slow, or the network or a device is stuck.",
}


def describe_stall(stall: Stall, snapshots: Mapping[int, Snapshot], plan: Plan) -> str:
    lead = stall.waits[0]
    lines = [f"stalled for {wording.duration(stall.seconds)} in {_operation(lead.operation)}"]
    rows = _missing_rows(stall, snapshots, plan) if stall.kind in ("missing", "exited") else []
    waiting = [row for wait in stall.waits for row in _waiting_rows(stall, wait, snapshots)]
    rows += waiting[:_MOST_ROWS] + [("", "", f"and {len(waiting) - _MOST_ROWS} more")] * (
        len(waiting) > _MOST_ROWS
    )
    width = max(len(who) for _, who, _ in rows)
    lines += [f"  {role:<8} {who:<{width}} {what}" for role, who, what in rows]
    if stall.kind in _ADVICE:
        lines.append(f"  {_ADVICE[stall.kind]}")
    if any(wait.operation.get("unrecorded") for wait in stall.waits):
        lines.append("  This torch has no flight recorder to read, so this is judged from stacks alone.")
    return "\n".join(lines)


def describe_stacks(stall: Stall, snapshots: Mapping[int, Snapshot]) -> str:
    involved = {*stall.culprits, *(rank for wait in stall.waits for rank in wait.waiting)}
    lines = stacks.folded_stacks(
        {rank: snapshots[rank] for rank in involved if rank in snapshots}, stall.culprits
    )
    return "\n".join(f"  {line}" for line in lines)


def describe_outlook(stall: Stall, stall_timeout: float | None) -> str:
    operation = stall.waits[0].operation
    backend = {"gloo": "Gloo", "nccl": "NCCL"}.get(operation.get("group", "").partition(":")[0], "torch")
    backend = "Horovod" if operation["kind"] == "horovod" or operation["op"] == "hvd.init" else backend
    if operation["timeout"]:
        theirs = f"{backend} gives up after {wording.duration(operation['timeout'])}"
    else:
        theirs = "Horovod itself waits for ever" if backend == "Horovod" else "Its own timeout is not known"
    if stall.proven_for is not None:
        return f"  {theirs}; the job will be ended before that, since it cannot go on."
    if stall_timeout is not None:
        return f"  {theirs}; --stall-timeout ends the job at {wording.duration(stall_timeout)}."
    return f"  {theirs}. The job is left running; --stall-timeout would end it."


def _operation(operation: Mapping[str, Any]) -> str:
    op, ranks = operation["op"], operation["ranks"]
    if operation["kind"] == "transfer":
        peer = wording.ranks(ranks) if ranks and len(ranks) == 1 else "any rank"
        return f"{op} {'to' if op == 'send' else 'from'} {peer}"
    group = f"the group of {wording.ranks(ranks)}" if ranks else "the default group"
    if operation["kind"] == "collective":
        label = f' "{operation["label"]}"' if operation["label"] else ""
        return f"{op} (collective {operation['seq']} of {group}{label})"
    name = f' "{operation["name"]}"' if operation.get("name") else ""
    details = [*(["Horovod"] if operation["kind"] == "horovod" else []), *([group] if ranks else [])]
    return f"{op}{name}" + (f" ({', '.join(details)})" if details else "")


def _doing(snapshot: Snapshot) -> str:
    if "exited" in snapshot:
        return f"exited with code {snapshot['code']} {stacks.place(snapshot).replace('after sys.exit ', '')}"
    activity = snapshot.get("activity", "")
    holds_gil = snapshot.get("source") == "memory" and activity != "stopped"
    return " ".join(filter(None, [activity, "with the GIL held" * holds_gil, stacks.place(snapshot)]))


def _missing_rows(stall: Stall, snapshots: Mapping[int, Snapshot], plan: Plan) -> list[tuple[str, str, str]]:
    rows = []
    groups = stacks.group_by(
        stall.culprits, {rank: _doing(snapshots.get(rank, {})) for rank in stall.culprits}
    )
    for doing, ranks in groups[:_MOST_ROWS]:
        if len(ranks) == 1:
            where = stacks.whereabouts(plan, ranks[0], snapshots.get(ranks[0], {}).get("pid"))
        else:
            where = wording.some(list(dict.fromkeys(plan.workers[rank].host for rank in ranks)), 3)
        rows.append(("missing", wording.ranks(ranks), f"{where}: {doing}"))
    return rows + [("", "", f"and {len(groups) - _MOST_ROWS} more")] * (len(groups) > _MOST_ROWS)


def _waiting_rows(stall: Stall, wait: Wait, snapshots: Mapping[int, Snapshot]) -> list[tuple[str, str, str]]:
    detail = ""
    if stall.kind == "mismatch":
        detail = f", calling {wait.operation['op']}"
    elif len(stall.waits) > 1:
        awaited = (
            f" for {wording.ranks(wait.missing)}"
            if wait.missing and wait.operation["kind"] != "transfer"
            else ""
        )
        detail = f",{awaited} in {_operation(wait.operation)}"
    role = "differs" if stall.kind == "mismatch" and wait.waiting[0] in stall.culprits else "waiting"
    groups = stacks.group_by(wait.waiting, {rank: stacks.place(snapshots[rank]) for rank in wait.waiting})
    return [(role, wording.ranks(ranks), place + detail) for place, ranks in groups]
