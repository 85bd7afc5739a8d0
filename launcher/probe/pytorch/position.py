"""A rank's position in each group, and its pending operations, from the recorder and from sequence numbers."""

from __future__ import annotations

from .. import live
from . import calls, entries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.common.reports import Operation

    from ..live import FrameCopy
    from .groups import Group, Groups


class Position:
    """Starts from the recorded entries. Then each group is added, by its status or by its sequence number."""

    def __init__(self, groups: Groups, recorded: list[entries.Entry]) -> None:
        self.issued: dict[str, int] = {f"world:{size}": count for size, count in groups.joins.items()}
        self.completed: dict[str, int] = {}
        self.entries: dict[str, list[entries.Entry]] = {}
        """The recorded ones, by their group's key."""
        self._groups = groups
        self._recording = {name for name, each in groups.recorders.items() if each.positions}
        by_group: dict[tuple[str, int], list[entries.Entry]] = {}
        for entry in recorded:
            by_group.setdefault((entries.backend_of(entry), entry["pg_id"]), []).append(entry)
        self._recording |= {backend for backend, _ in by_group}
        timed = entries.has_start_times(recorded)
        found = [each for own in by_group.values() for each in self._add_entries(own, timed)]
        self.operations = [operation for _, operation in sorted(found, key=lambda each: each[0])]
        """The oldest that is pending in each group and with each peer, in the order of their issue."""
        for group in groups.known:
            self.issued.update(group.transfers)

    def add_by_status(self, group: Group) -> None:
        """For a group of the old NCCL backend whose entries must not be read."""
        self.issued[group.key] = group.issued()
        if seq := self._groups.oldest_pending(group):
            self.operations.append(_collective(self._groups, group, seq))

    def add_without_completions(self, group: Group, captured: bool) -> None:
        """For a group on a device whose completions go unnoted. What looks pending there may have ended long ago."""
        self.completed.pop(group.key, None)
        self.operations = [each for each in self.operations if each["group"] != group.key]
        collectives = [entry for entry in self.entries.get(group.key, ()) if not entry["is_p2p"]]
        if collectives:
            members = self._groups.members(group.process_group())
            ((_, latest, _),) = entries.oldest_operations(collectives[-1:], group.key, members, timed=False)
            self.operations.append({**latest, "guessed": True, "on_device": True})
            return
        self.issued.setdefault(group.key, group.issued())
        if not captured:
            self.operations += latest_collectives(self._groups, [group])

    def add_latest_transfers(self, group: Group) -> None:
        """For a rank that waits for its device, though nothing is known to be pending there."""
        self.operations += [{**each, "guessed": True} for each in list(group.latest_transfers.values())]

    def add_if_unused(self, group: Group) -> None:
        """For a group whose recorder counts by itself. If its entries are overwritten, its position is not known."""
        if not group.issued():
            self.issued.setdefault(group.key, 0)

    def is_recorded(self, group: Group) -> bool:
        return group.backend in self._recording

    def add_gloo_by_number(self, group: Group, call: FrameCopy | None, waiting: bool) -> None:
        """`call` is the call into torch.distributed that the thread is inside."""
        self.issued[group.key] = issued = group.issued()
        if issued and not group.is_destroyed:
            operation = self._latest(group, issued, call)
            if "op" in operation or (waiting and call is None):
                self.operations.append(operation)

    def add_by_number(
        self, group: Group, frame: FrameCopy | None, call: FrameCopy | None, captured: bool
    ) -> None:
        """Adds what a device's recorder lacks: everything if it is off, or else a collective that is starting."""
        issued = group.issued()
        recorded = self.issued.get(group.key)
        self.issued[group.key] = max(issued, recorded or 0)
        if recorded is None:  # its entries may have been overwritten
            recorded = self._groups.status_of(group)[0]
        # A captured collective is counted too, and never recorded.
        if group.is_destroyed or issued <= recorded or captured:
            return
        operation = self._latest(group, issued, call)
        if group.recorder.asks_device and issued == 1 and calls.is_in_torch(frame):
            # A group's first collective blocks while its communicator is made, before anything is recorded.
            is_sure = calls.is_in_torch(frame, "torch.distributed.")
            self.operations.append(
                {**operation, "starting": True, "unrecorded": False, "guessed": not is_sure}
            )
        elif group.backend not in self._recording:
            self.operations.append(operation)

    def _add_entries(self, own: list[entries.Entry], timed: bool) -> list[tuple[int, Operation]]:
        """Notes one group's position. Returns its oldest pending operations, each with the time of its issue."""
        group = self._groups.of_entry(own[0])
        key = group.key if group else f"{entries.backend_of(own[0])}:unknown/{own[0]['pg_id']}"
        is_doubtful = False
        if group and group.recorder.is_hooked and group.has_numbers:
            if group.shares_numbers:
                own = entries.numbered_up_to(group.issued(), own)
                is_doubtful = group.recorder.has_refused
            else:  # the recorder has counted an operation that never reached the backend
                is_doubtful = own[-1]["collective_seq_id"] > group.issued()
        self.issued[key] = self.completed[key] = max(entry["collective_seq_id"] for entry in own)
        if group:
            self.entries[key] = own
        if group and group.is_destroyed:
            return []
        members = self._groups.members(group and group.process_group())
        found = []
        for entry, operation, count in entries.oldest_operations(entries.pending(own), key, members, timed):
            operation["on_device"] = bool(group and group.is_on_device)
            operation["doubtful"] = is_doubtful
            if operation["kind"] == "collective":
                self.completed[key] = operation["seq"] - 1
            elif group and len(peers := operation["ranks"] or []) == 1:
                posted = group.transfers.get(entries.channel(key, operation["op"], peers[0]), 0)
                operation["seq"] = max(0, posted - count + 1)
            found.append((entry["time_created_ns"], operation))
        return found

    def _latest(self, group: Group, issued: int, call: FrameCopy | None) -> Operation:
        """The group's latest collective. It has a name, and is known to be pending, if the thread is inside it."""
        operation: Operation = {
            **_collective(self._groups, group, issued),
            "unrecorded": True,
            "guessed": True,
        }
        if call and not call.f_code.co_name.startswith((*calls.TRANSFERS, *calls.UNRECORDED)):
            backends = self._groups.of(live.variables(call, "group").get("group"))
            if group in backends and not group.is_checked:
                return {
                    **operation,
                    "op": entries.users_name(call.f_code.co_name),
                    "guessed": len(backends) > 1,
                }
        return operation


def latest_collectives(groups: Groups, chosen: list[Group]) -> list[Operation]:
    """Each group's latest, by its sequence number. It may have ended, so it is a guess."""
    numbers = [(group, group.issued()) for group in chosen]
    return [{**_collective(groups, group, seq), "guessed": True} for group, seq in numbers if seq]


def _collective(groups: Groups, group: Group, seq: int) -> Operation:
    return {
        "kind": "collective",
        "group": group.key,
        "ranks": groups.members(group.process_group()),
        "seq": seq,
        "label": group.label,
        "timeout": group.timeout,
        "on_device": group.is_on_device,
    }
