"""The driver's error events, called Xids, sorted by the action that NVIDIA's catalogue advises."""

from __future__ import annotations

import ctypes
from typing import Any

from launcher.agent.devices.queries import Queries
from launcher.protocol import Trouble

_XID_EVENTS = 0x8
_MOST_EVENTS = 256

# The script's own error tells more than these do.
_CAUSED_BY_APPLICATIONS = {13, 31, 43, 45, 68, 109}
_TO_BE_IGNORED = {14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
# After these the card needs a reset or a repair. Any Xid that is in no table is reported, but is no fault:
# for most, NVIDIA advises only to restart the application.
_FAULTS = {
    46: "it has stopped processing",
    48: "an uncorrectable memory error",
    54: "its power cable is not connected",
    61: "its microcontroller has stopped",
    62: "its microcontroller has stopped",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its firmware does not answer",
    120: "an error in its firmware",
    136: "an NVLink could not be set up",
    140: "an uncorrectable memory error",
    143: "it could not be initialised",
    151: "a key could not be rotated",
    154: "the driver asks for a reset or a reboot",
    155: "an NVLink error",
    156: "a part of it has been retired",
    158: "a fatal timeout",
    167: "a fatal timeout on its PCIe link",
    169: "its microcontroller has stopped",
    171: "an uncorrectable memory error",
    172: "an uncorrectable memory error",
}
_MEANINGS = {8: "it stopped processing a program", 94: "a contained memory error", **_FAULTS}


class XidLog:
    """The Xid events of each card, from when it was first read. Earlier ones are only in the kernel's log."""

    def __init__(self, nvml: Queries) -> None:
        self._nvml = nvml
        self._events: Any = None
        self._indices: dict[int | None, int] = {}
        self._xids: dict[int, list[int]] = {}

    def follow(self, handle: Any, index: int) -> None:
        if _address(handle) not in self._indices:
            self._indices[_address(handle)] = index
            self._events = self._events or self._nvml.ask("nvmlEventSetCreate")
            if self._events:
                self._nvml.ask("nvmlDeviceRegisterEvents", handle, _XID_EVENTS, self._events)

    def catch_up(self) -> None:
        for _ in range(_MOST_EVENTS if self._events else 0):
            if not (event := self._nvml.ask("nvmlEventSetWait_v2", self._events, 0)):
                return
            known = self._xids.setdefault(self._indices.get(_address(event.device), -1), [])
            if event.eventType == _XID_EVENTS and event.eventData not in known:
                known.append(event.eventData)

    def of(self, index: int) -> list[Trouble]:
        harmless = _CAUSED_BY_APPLICATIONS | _TO_BE_IGNORED
        return [_trouble(xid) for xid in self._xids.get(index, ()) if xid not in harmless]


def _trouble(xid: int) -> Trouble:
    meaning = f" ({_MEANINGS[xid]})" if xid in _MEANINGS else ""
    return Trouble(kind=f"xid-{xid}", text=f"reported Xid {xid}{meaning}", is_fault=xid in _FAULTS)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
