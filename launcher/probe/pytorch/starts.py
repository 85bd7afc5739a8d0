"""Telling whether the device has reached a pending operation, for a backend whose recorder does not.

With --gpu-timing, an event goes into the stream before each operation, as the old NCCL backend's own events do.
"""

from __future__ import annotations

import sys
from _weakref import ref

from ..debuglog import passed_over
from .device import uses_gpu
from .entries import is_unfinished

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from .captures import Captures
    from .device import Device
    from .entries import Entry
    from .groups import Groups

_HOOK_ID = 0x6C61756E6368  # "launch", which keeps it apart from the script's own hooks
_MOST_EVENTS = 2000


class Starts:
    """Records an event before each operation, and later asks which of them the device has reached."""

    def __init__(self, groups: Groups, device: Device, captures: Captures) -> None:
        self._groups = groups
        self._device = device
        self._captures = captures
        self._events: dict[tuple[str, int], Any] = {}
        self._watched: list[Any] = []

    def watch(self, key: str, process_group: Any) -> None:
        default_device = process_group.bound_device_id

        def before_operation(arguments: Any) -> None:
            try:
                tensors = arguments.input_tensors or arguments.output_tensors
                self._record(key, arguments.op_id, tensors[0].device if tensors else default_device)
            except Exception:
                passed_over()

        process_group.register_pre_hook(_HOOK_ID, before_operation)
        self._watched = [*(each for each in self._watched if each()), ref(process_group)]

    def stop(self) -> None:
        """A group that outlived Python would crash as it let go of a Python function."""
        watched, self._watched = self._watched, []
        for each in watched:
            if (process_group := each()) is not None:
                process_group.unregister_pre_hook(_HOOK_ID)

    def added_to(self, recorded: Sequence[Entry]) -> list[Entry]:
        """The entries, in which the unfinished ones say whether they have `started`, as far as that is known."""
        events = {}
        for index, entry in enumerate(recorded if self._watched else ()):
            group = self._groups.of_entry(entry) if is_unfinished(entry) else None
            if group and (event := self._events.get((group.key, entry["op_id"]))):
                events[index] = event
        found = list(recorded)
        if events:
            reached = self._device.have_been_reached([event.cuda_event for event in events.values()])
            for index, has_started in zip(events, reached or ()):
                found[index] = {**found[index], "started": has_started}
        return found

    def _record(self, group: str, operation: int, device: Any) -> None:
        if device is None or device.type != "cuda" or not uses_gpu() or self._captures.is_under_way:
            return
        self._events[group, operation] = sys.modules["torch.cuda"].current_stream(device).record_event()
        if len(self._events) > _MOST_EVENTS:
            del self._events[next(iter(self._events))]
