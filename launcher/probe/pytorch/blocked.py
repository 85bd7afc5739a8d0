"""What a thread is blocked in, where neither the flight recorder nor a sequence number shows it."""

from __future__ import annotations

from .. import frames, live
from . import calls, entries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.common.reports import Operation

    from ..live import FrameCopy
    from .groups import Groups
    from .transfers import Transfers


def with_the_call(
    known: list[Operation], call: FrameCopy, frame: FrameCopy, groups: Groups, transfers: Transfers
) -> list[Operation]:
    """`call` is the outermost call into torch.distributed, or the line of a `work.wait()`."""
    name = call.f_code.co_name
    if not calls.is_c10d(call):
        return known + [{**each, "guessed": True} for each in transfers.unfinished()]
    if name in calls.UNRECORDED:
        return [*known, _from_stack(call, frame, groups)]
    if not calls.is_c10d(next(frames.outwards(frame))):  # it is, say, pickling an object
        return known
    if name.startswith(calls.TRANSFERS):
        return [*known, *_transfer(known, call, frame, groups, transfers)]
    backends = groups.of(live.variables(call, "group").get("group"))
    pending = {operation["group"] for operation in known if not operation.get("guessed")}
    is_shown = any(group.key in pending for group in backends)
    # With TORCH_DISTRIBUTED_DEBUG=DETAIL, ranks first meet in a hidden group of the checker's.
    if is_shown or (backends and not backends[0].is_checked):
        return known
    return [*(each for each in known if each["ranks"] != []), _from_stack(call, frame, groups)]


def _transfer(
    known: list[Operation], call: FrameCopy, frame: FrameCopy, groups: Groups, transfers: Transfers
) -> list[Operation]:
    latest = transfers.latest
    name = call.f_code.co_name
    if latest is None or not (transfers.is_posting or name.startswith(("send", "recv"))):
        return []
    if any(each.get("group") == latest["group"] and each["kind"] == "transfer" for each in known):
        return []
    if name == "batch_isend_irecv":
        # It makes the whole group's communicator, where a lone transfer makes only its pair's.
        return [_from_stack(call, frame, groups)]
    from_any = entries.channel(latest["group"], "recv", None)
    if latest["op"] == "recv" and any(from_any in group.transfers for group in groups.known):
        return [{**latest, "seq": 0}]  # earlier messages of that peer may have gone uncounted
    return [latest]


def _from_stack(call: FrameCopy, frame: FrameCopy, groups: Groups) -> Operation:
    name = call.f_code.co_name
    default = call.f_globals["_world"].default_pg
    variables = live.variables(call, "timeout", "ranks", "backend", "parent_pg", "group")
    timeout = variables.get("timeout")
    operation: Operation = {"kind": "call", "op": name, "timeout": timeout and timeout.total_seconds()}
    if name == "init_process_group":
        rank, size = calls.joins_as(frame)
        join: Operation = {"kind": "join", "group": f"world:{size}", "seq": groups.joins.get(size, 0) + 1}
        join["starting"] = (
            "nccl" in next(frames.outwards(frame)).f_code.co_name
        )  # the new backend connects at once
        return {**operation, **join, "joins_as": (rank, size)}
    if name == "new_group":
        ranks = variables.get("ranks")
        # The new NCCL backend, and the old one after `device_id=`, split the default group, which takes every rank.
        splits = getattr(default, "bound_device_id", None) and variables.get("backend") in (None, "nccl")
        return {**operation, "ranks": None if ranks is None or splits else sorted(map(int, ranks))}
    group = variables.get("parent_pg" if name == "split_group" else "group") or default
    return {**operation, "op": entries.users_name(name), "ranks": groups.members(group)}
