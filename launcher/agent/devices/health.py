"""What NVML says against a card's memory and clocks. A question without an answer counts neither for nor against."""

from __future__ import annotations

from typing import Any

from launcher.agent.devices.queries import Queries
from launcher.protocol import Trouble

_UNCORRECTED, _SINCE_THE_DRIVER_LOADED = 1, 0
# The function was renamed, and drivers may have either.
_CLOCK_REASONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
_IDLE = 0x1
_HARDWARE_SLOWDOWN = 0x8
_OVERHEATING = 0x20
_HEAT_EMERGENCY = 0x40
_POWER_BRAKE = 0x80


def troubles_of(nvml: Queries, handle: Any) -> list[Trouble]:
    found = []
    if errors := nvml.ask("nvmlDeviceGetTotalEccErrors", handle, _UNCORRECTED, _SINCE_THE_DRIVER_LOADED):
        noun = "errors" if errors > 1 else "error"
        found.append(_fault("ecc", f"has had {errors} uncorrected memory {noun} (ECC)"))
    # Rows and pages that are out of use already stay so for life, and do no harm.
    _, _, is_pending, has_failed = nvml.ask("nvmlDeviceGetRemappedRows", handle) or (0, 0, 0, 0)
    if has_failed:
        found.append(_fault("remap", "has faulty memory that could not be remapped"))
    elif is_pending or nvml.ask("nvmlDeviceGetRetiredPagesPendingStatus", handle):
        found.append(_fault("remap", "has faulty memory that is remapped only at its next reset"))
    if causes := _throttling_causes(nvml.ask_first(_CLOCK_REASONS, handle) or 0):
        found.append(Trouble(kind="throttled", text=f"was throttled {' and '.join(causes)}", is_fault=False))
    return found


def _throttling_causes(reasons: int) -> list[str]:
    """Takes NVML's mask of clock events. A power cap is ordinary, and is not among the causes."""
    causes = []
    # A card that is idle has lowered its clocks for that reason, and loses nothing to a mild limit.
    if reasons & _HEAT_EMERGENCY or (reasons & _OVERHEATING and not reasons & _IDLE):
        causes.append("for heat")
    if reasons & _POWER_BRAKE:
        causes.append("by its power supply")
    if reasons & _HARDWARE_SLOWDOWN and not reasons & (_HEAT_EMERGENCY | _POWER_BRAKE):  # which both set it
        causes.append("by its hardware")
    return causes


def _fault(kind: str, text: str) -> Trouble:
    return Trouble(kind=kind, text=text, is_fault=True)
