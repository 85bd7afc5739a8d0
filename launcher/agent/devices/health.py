"""What NVML says against a card. A question that it does not answer counts neither for nor against."""

from __future__ import annotations

import ctypes
from typing import Any

import pynvml

from launcher.common import debuglog
from launcher.protocol import Trouble

_XID_EVENTS = 0x8
_CAUSED_BY_APPLICATIONS = (13, 31, 43, 45, 68, 109)
_XIDS = {
    48: "an uncorrectable memory error",
    63: "a memory row must be remapped",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    94: "a contained memory error",
    95: "an uncontained memory error",
    119: "its firmware does not answer",
}
_THROTTLES = ((0x40, "for heat"), (0x80, "by its power supply"), (0x8, "by its hardware"))
_UNCORRECTED, _SINCE_THE_DRIVER_LOADED = 1, 0
_MOST_RETIRED_PAGES = 10
_MOST_EVENTS = 256


class XidLog:
    """The Xid events of each card, from when it was first read. Earlier ones are only in the kernel's log."""

    def __init__(self) -> None:
        self._events: Any = None
        self._indices: dict[int | None, int] = {}
        self._xids: dict[int, list[int]] = {}

    def follow(self, handle: Any, index: int) -> None:
        if _address(handle) not in self._indices:
            self._indices[_address(handle)] = index
            self._events = self._events or _ask("nvmlEventSetCreate")
            if self._events:
                _ask("nvmlDeviceRegisterEvents", handle, _XID_EVENTS, self._events)

    def catch_up(self) -> None:
        for _ in range(_MOST_EVENTS if self._events else 0):
            if not (event := _ask("nvmlEventSetWait", self._events, 0)):
                return
            known = self._xids.setdefault(self._indices.get(_address(event.device), -1), [])
            if event.eventType == _XID_EVENTS and event.eventData not in (*_CAUSED_BY_APPLICATIONS, *known):
                known.append(event.eventData)

    def of(self, index: int) -> list[Trouble]:
        return [
            _fault(f"xid-{xid}", f"reported Xid {xid}" + (f" ({_XIDS[xid]})" if xid in _XIDS else ""))
            for xid in self._xids.get(index, ())
        ]


def troubles_of(handle: Any) -> list[Trouble]:
    found = []
    if errors := _ask("nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _SINCE_THE_DRIVER_LOADED):
        found.append(_fault("ecc", f"has had {errors} uncorrected memory error{'s' * (errors > 1)} (ECC)"))
    _, _, is_pending, has_failed = _ask("nvmlDeviceGetRemappedRows", handle) or (0, 0, 0, 0)
    if has_failed:
        found.append(_fault("remap", "has faulty memory that could not be remapped"))
    elif is_pending or _ask("nvmlDeviceGetRetiredPagesPendingStatus", handle):
        found.append(_fault("remap", "has faulty memory that is remapped only at its next reset"))
    elif (
        pages := sum(len(_ask("nvmlDeviceGetRetiredPages", handle, why) or ()) for why in (0, 1))
    ) > _MOST_RETIRED_PAGES:
        found.append(_fault("remap", f"has retired {pages} pages of faulty memory"))
    # The call was renamed, and drivers may have either.
    names = (f"nvmlDeviceGetCurrentClocks{word}Reasons" for word in ("Event", "Throttle"))
    reasons = next(filter(None, (_ask(name, handle) for name in names)), 0)
    if why := next((words for bit, words in _THROTTLES if reasons & bit), ""):
        found.append(Trouble(kind="throttled", text=f"was throttled {why}", is_fault=False))
    width, widest = (_ask(f"nvmlDeviceGet{which}PcieLinkWidth", handle) for which in ("Curr", "Max"))
    if width and widest and width < widest:
        found.append(
            Trouble(kind="pcie", text=f"has a PCIe link of x{width}, and not x{widest}", is_fault=False)
        )
    return found


def _fault(kind: str, text: str) -> Trouble:
    return Trouble(kind=kind, text=text, is_fault=True)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _ask(function: str, *arguments: Any) -> Any:
    """None where the binding, the driver or the card lacks it."""
    with debuglog.suppress(pynvml.NVMLError, AttributeError):
        return getattr(pynvml, function)(*arguments)
    return None
