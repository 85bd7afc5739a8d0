"""From flight-recorder dumps to the snapshots that a live probe would have given."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.diagnosis import checked
from launcher.diagnosis.evidence import Call, Operation, RankSnapshot
from launcher.diagnosis.frames import Frame, Stack
from launcher.diagnosis.stall.mistakes import with_mistake
from launcher.diagnosis.stall.search import Stall, diagnose
from launcher.probe.pytorch import entries, recent
from launcher.spec.entry import MAX_WORKERS

Entry = Mapping[str, Any]

_DEFAULT_GROUP = "default_pg"
_BACKENDS_WITH_STATUS = ("nccl", "nccl2", "nccl-lazy")
_LONG_ENOUGH = 1.0  # a dump does not say for how long a rank has waited, so every wait counts


class Dump(NamedTuple):
    """What the diagnosis needs of one rank's file, which is little beside the file itself."""

    operations: list[Operation]
    issued: dict[str, int]
    completed: dict[str, int]
    by_status: dict[str, int]
    """By name, the positions in groups that have no entry. They may count transfers instead of collectives."""
    with_transfers: set[str]
    stack: Stack
    world_size: int
    """0 where the file does not say."""
    calls: tuple[Call, ...] = ()


def summarise(document: Any) -> Dump:
    """Raises `checked.Malformed` for what is no dump."""
    try:
        return _summarise(document)
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        raise checked.Malformed(str(error)) from None


def diagnose_dumps(
    dumps: Mapping[int, Dump], world_size: int
) -> tuple[Stall | None, dict[int, RankSnapshot]]:
    with_transfers = set().union(*(dump.with_transfers for dump in dumps.values()))
    users = defaultdict(list)
    for rank, dump in sorted(dumps.items()):
        for group in dump.issued:
            users[group].append(rank)
    lowest = {group: min(dumps[rank].issued[group] for rank in ranks) for group, ranks in users.items()}
    snapshots = {}
    for rank, dump in dumps.items():
        # The old NCCL backend's status counts from 1, as entries do, and the new one's from 0.
        by_status = {
            key: seq + (backend != "nccl")
            for name, seq in dump.by_status.items()
            for backend in _BACKENDS_WITH_STATUS
            if (key := f"{backend}:{name}/1") in users and key not in with_transfers
        }
        # Gloo's dumps do not list a subgroup's members. Those that have used it will do, if one of them is late.
        operations = tuple(
            each._replace(ranks=tuple(users[each.group]))
            if each.ranks == () and lowest[each.group] < each.seq
            else each
            for each in dump.operations
        )
        snapshots[rank] = RankSnapshot(
            rank,
            "dump",
            dump.stack,
            idle_seconds=_LONG_ENOUGH,
            waiting=bool(operations),
            operations=operations,
            reached=by_status | dump.issued,
            completed=by_status | dump.completed,
            calls=dump.calls,
        )
    stall = diagnose(snapshots, world_size, _LONG_ENOUGH)
    return stall and with_mistake(stall, snapshots, None), snapshots


def _summarise(document: Mapping[str, Any]) -> Dump:
    if "version" not in document:
        raise KeyError("version")
    recorded: list[Entry] = list(filter(entries.is_telling, document.get("entries", [])))
    members = {name: _members(config) for name, config in document.get("pg_config", {}).items() if name}
    by_number: dict[int, list[Entry]] = defaultdict(list)
    for entry in recorded:
        by_number[entry["pg_id"]].append(entry)
    timed = entries.has_start_times(recorded)
    is_pruned = not any(entry["state"] == "completed" for entry in recorded)
    status = {int(number): each for number, each in document.get("pg_status", {}).items()}
    # With only active entries, a device that is behind has none that shows the timing to be on.
    timed = timed or any(int(each.get("last_started_collective", -1)) > 0 for each in status.values())
    dump = Dump(
        [], {}, {}, {}, set(), (), max((max(each, default=-1) + 1 for each in members.values()), default=0)
    )
    found = []
    generations = Counter[str]()
    by_key = {}
    for number, own in sorted(by_number.items()):
        name, description = own[0]["process_group"]
        backend = entries.backend_of(own[0])
        generations[f"{backend}:{name}"] += 1
        key = f"{backend}:{name}/{generations[f'{backend}:{name}']}"
        dump.issued[key] = dump.completed[key] = max(int(entry["collective_seq_id"]) for entry in own)
        by_key[key] = own
        if any(entry["p2p_seq_id"] for entry in own):
            dump.with_transfers.add(key)
        # Gloo also retires what has timed out or failed. NCCL with TORCH_NCCL_BLOCKING_WAIT retires nothing.
        is_unwatched = backend == "nccl" and len(own) > 1 and _has_completed_nothing(status.get(number))
        has_only_retired = backend == "gloo" and own[-1]["retired"] and own[-1]["state"] != "completed"
        may_be_pending = is_unwatched or has_only_retired
        last = own[-1:] if may_be_pending and own[-1] is recorded[-1] else []
        if is_unwatched:
            own = []
            del dump.completed[key]
        elif backend == "nccl" and is_pruned:
            own = _without_finished_batches(own, status.get(number))
        ranks = None if description == _DEFAULT_GROUP else members.get(name, [])
        for entry, operation, _ in entries.oldest_operations(entries.pending(own), key, ranks, timed):
            if operation["kind"] == "collective":
                dump.completed[key] = operation["seq"] - 1
            found.append((entry, checked.read(Operation, operation)))
        for entry, operation, _ in entries.oldest_operations(last, key, ranks, timed):
            found.append((entry, checked.read(Operation, {**operation, "guessed": True})))
    found.sort(key=lambda each: int(each[0]["record_id"]))
    dump.operations.extend(operation for _, operation in found)
    dump.by_status.update(_positions_by_status(status, members, by_number))
    entry_with_stack = found[0][0] if found else recorded[-1] if recorded else {}
    stack = tuple(checked.read(Frame, each) for each in recent.stack_of(entry_with_stack.get("frames", ())))
    calls = tuple(checked.read(Call, each) for each in recent.recent_calls(by_key))
    return dump._replace(stack=stack, calls=calls)


def _members(config: Mapping[str, Any]) -> list[int]:
    ranks = json.loads(config["ranks"]) if isinstance(config["ranks"], str) else config["ranks"]
    if not all(isinstance(rank, int) and 0 <= rank < MAX_WORKERS for rank in ranks):
        raise ValueError("a group's members are no ranks")
    return list(ranks)


def _has_completed_nothing(status: Mapping[str, Any] | None) -> bool:
    return status is not None and int(status["last_completed_collective"]) < 0


def _without_finished_batches(own: list[Entry], status: Mapping[str, Any] | None) -> list[Entry]:
    """A dump of active entries alone keeps a finished batch's members, and drops the entry that closed it."""
    if status and status["last_enqueued_collective"] == status["last_completed_collective"]:
        return []
    numbers = Counter((e["collective_seq_id"], e["p2p_seq_id"]) for e in own)
    closed = {(e["collective_seq_id"], e["p2p_seq_id"]) for e in own if entries.is_closing(e)}
    batches_transfers = any(e["is_p2p"] and numbers[e["collective_seq_id"], e["p2p_seq_id"]] > 1 for e in own)

    def is_finished(entry: Entry) -> bool:
        number = entry["collective_seq_id"], entry["p2p_seq_id"]
        return number not in closed and (numbers[number] > 1 or (batches_transfers and entry["is_p2p"]))

    return [entry for entry in own if not is_finished(entry)]


def _positions_by_status(
    status: Mapping[int, Any], members: Mapping[str, list[int]], by_number: Mapping[int, Sequence[Entry]]
) -> dict[str, int]:
    """A dump lists groups by name, and their status by number. Both rise in the order in which groups are made."""
    if len(status) != len(members) or not all(name.isdecimal() for name in members):
        return {}
    names = dict(zip(sorted(status), sorted(members, key=int), strict=True))
    if any(names.get(number) != own[0]["process_group"][0] for number, own in by_number.items()):
        return {}
    return {
        name: int(status[number]["last_enqueued_collective"])
        for number, name in names.items()
        if number not in by_number
    }
