"""The process groups that a worker has made, each under a key on which all of its members agree."""

from __future__ import annotations

from _thread import get_ident
from _weakref import ref

from ..debuglog import passed_over
from ..hooks import wrap
from . import entries
from .recorder import Recorder, recorder_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from launcher.common.reports import Operation

_MOST_DESTROYED_KEPT = 64


class Group:
    """One backend of one process group. It never keeps torch's object alive."""

    def __init__(
        self, key: str, name: str, process_group: Any, device: Any, recorder: Recorder, shares_numbers: bool
    ) -> None:
        backend = _backend_of(process_group, device)
        self.key = key
        self.name = name
        self.backend = key.partition(":")[0]
        self.recorder = recorder
        self.is_on_device = device.type != "cpu" and self.backend != "gloo"
        """If so, the CPU goes on after issuing an operation, and the device runs it later."""
        self.shares_numbers = shares_numbers
        """Whether a hooked recorder counts its operations together with those of the group's other backend."""
        self.older = set(recorder.positions)
        """The recorder's numbers for the groups that were made before it, some perhaps under its name."""
        self.number: int | None = getattr(backend, "uid", None)
        """The recorder's number for it. Only the old NCCL backend tells."""
        self.label = entries.label_of(getattr(process_group, "group_desc", ""))
        timeout = getattr(getattr(backend, "options", None), "_timeout", None)
        self.timeout: float | None = timeout and timeout.total_seconds()
        self.is_checked = hasattr(process_group._get_backend(device), "wrapped_pg")
        """Whether torch's debugging checker holds each collective back until all members have come."""
        self.transfers: dict[str, int] = {}
        self.latest_transfers: dict[str, Operation] = {}
        self.uncounted = 0
        """How much of Gloo's sequence number is not for collectives, and so differs between members."""
        self.extra_numbers = 0
        """How far the numbers in Gloo's recorder are ahead of `issued`."""
        self.is_destroyed = False
        self.process_group = ref(process_group)
        self._device = device
        self._issued = 0
        self.has_numbers = True

    def issued(self) -> int:
        """How many collectives this rank has begun to issue, by torch's sequence number. 0 if there is none."""
        process_group = self.process_group()
        if self.has_numbers and not self.is_destroyed and process_group is not None:
            try:
                number = _backend_of(process_group, self._device)._get_sequence_number_for_group()
                self._issued = number - self.uncounted
            except (RuntimeError, AttributeError):
                passed_over()
                self.has_numbers = False
        return self._issued


class Groups:
    """Follows the making and destroying of process groups, and keeps a recorder for each backend."""

    def __init__(self, on_new: Callable[[Group], None]) -> None:
        self._on_new = on_new
        self.known: list[Group] = []
        self.recorders: dict[str, Recorder] = {}
        self.backends: set[str] = set()
        self.shortest_timeout: float | None = None
        self.joins: dict[int, int] = {}
        """For each world size, how many worlds this rank has joined. Ranks may sit out a smaller world."""
        self.thread: int | None = None
        """The one that made the default group."""
        self._c10d: Any = None
        self._generation = ""
        self._uses_of_name: dict[str, int] = {}

    def watch(self, c10d: Any) -> None:
        self._c10d = c10d
        wrap(c10d, "_register_process_group", after=lambda _, args: self._add(*args))
        wrap(c10d, "_unregister_process_group", before=lambda args: self._retire(args[0]))
        wrap(c10d, "_update_default_pg", before=lambda args: self._change_world(args[0]))

    @property
    def has_joined(self) -> bool:
        return self._c10d is not None and bool(self._c10d.is_initialized())

    def recorder_of(self, backend: str) -> Recorder:
        """From now on it is read. The first reading fixes its size, so it must not come before the script's choice."""
        if backend not in self.recorders:
            self.recorders = {**self.recorders, backend: recorder_for(backend, self._c10d)}
        return self.recorders[backend]

    def of(self, process_group: Any) -> list[Group]:
        """Its backends; those of the default group for None."""
        process_group = self._c10d._world.default_pg if process_group is None else process_group
        return [
            group for group in self.known if not group.is_destroyed and group.process_group() is process_group
        ]

    def of_entry(self, entry: entries.Entry) -> Group | None:
        """None for a group that was built straight from a store."""
        name = entry["process_group"][0]
        backend = entries.backend_of(entry)
        for group in reversed(self.known):
            if (group.name, group.backend) == (name, backend) and entry["pg_id"] not in group.older:
                return group
        return None

    def live_on_device(self) -> list[Group]:
        return [group for group in self.known if group.is_on_device and not group.is_destroyed]

    def status_of(self, group: Group) -> tuple[int, int]:
        """The last enqueued and last completed operation of a group that has a number, as of the latest poll."""
        return group.recorder.positions.get(-1 if group.number is None else group.number, (0, 0))

    def oldest_pending(self, group: Group) -> int:
        """By that status, the number of its oldest pending collective, or 0. Transfers make the status useless."""
        enqueued, completed = self.status_of(group)
        is_telling = completed > 0 and not (group.transfers or group.is_destroyed)
        return completed + 1 if is_telling and enqueued > completed else 0

    def members(self, process_group: Any) -> list[int] | None:
        """In the order of their ranks in the group. None stands for everyone, and no member for not known."""
        world = self._c10d._world
        if process_group is not None and process_group is world.default_pg:
            return None
        return [int(rank) for rank in world.pg_group_ranks.get(process_group, ())]

    def _add(self, name: str, process_group: Any) -> None:
        if self._c10d._world.default_pg is None:
            size, self.thread = process_group.size(), get_ident()
            self._generation, self._uses_of_name = f"{size}.{self.joins.get(size, 0) + 1}", {}
        uses = self._uses_of_name[name] = self._uses_of_name.get(name, 0) + 1
        # A backend that serves the CPU too is known by that device.
        served = sorted(process_group._device_types, key=lambda each: each.type == "cpu")
        devices = {_name_of(_backend_of(process_group, each)): each for each in served}
        for backend, device in devices.items():
            recorder = self.recorder_of(backend)
            recorder.poll()
            key = f"{backend}:{name}/{self._generation}.{uses}"
            group = Group(key, name, process_group, device, recorder, shares_numbers=len(devices) > 1)
            # The probe's thread reads these meanwhile, so they are replaced and not changed.
            self.known, self.backends = [*self.known, group], {*self.backends, backend}
            self.shortest_timeout = min(filter(None, (self.shortest_timeout, group.timeout)), default=None)
            self._on_new(group)

    def _change_world(self, default: Any) -> None:
        if default is None:
            self._retire(None)
        else:
            self.joins = {**self.joins, default.size(): self.joins.get(default.size(), 0) + 1}

    def _retire(self, name: str | None) -> None:
        """Keeps the last position of the group that is being destroyed, or of all for None."""
        for group in self.known:
            if name in (None, group.name):
                group.issued()
                group.is_destroyed = True
        forgotten = [group for group in self.known if group.is_destroyed][:-_MOST_DESTROYED_KEPT]
        self.known = [group for group in self.known if group not in forgotten]


def _backend_of(process_group: Any, device: Any) -> Any:
    backend = process_group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL puts a checker around it


def _name_of(backend: Any) -> str:
    """The name under which its operations are recorded. One that is written in Python may not give any."""
    try:
        return str(backend.name()).replace(":", "-")
    except Exception:
        passed_over()
        return type(backend).__name__.removeprefix("ProcessGroup").lower()
