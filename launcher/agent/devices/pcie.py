"""Telling a PCIe link that has lost lanes from one that was built with fewer than its card has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.agent import system
from launcher.agent.devices.queries import Queries
from launcher.protocol import Trouble

_MOST_LANES = 32  # the kernel gives 255 where it does not know


class Link(NamedTuple):
    """Numbers of lanes, each 0 if it is unknown."""

    in_use: int
    of_card: int
    of_slot: int


def read_link(nvml: Queries, handle: Any) -> Link:
    in_use = nvml.ask("nvmlDeviceGetCurrPcieLinkWidth", handle) or 0
    of_card = nvml.ask("nvmlDeviceGetMaxPcieLinkWidth", handle) or 0
    if 0 < in_use < of_card and (pci := nvml.ask("nvmlDeviceGetPciInfo_v3", handle)):
        address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        lanes = system.read(f"/sys/bus/pci/devices/{address}/../max_link_width")
        if lanes.isdecimal() and int(lanes) <= _MOST_LANES:
            return Link(in_use, of_card, int(lanes))
    return Link(in_use, of_card, 0)


def troubles_of(link: Link, alike: Sequence[Link]) -> list[Trouble]:
    """`alike` has the links of the host's other cards of the same model."""
    if not _has_lost_lanes(link, alike):
        return []
    text = f"has a PCIe link of x{link.in_use}, and not x{link.of_card}"
    return [Trouble(kind="pcie", text=text, is_fault=False)]


def _has_lost_lanes(link: Link, alike: Sequence[Link]) -> bool:
    if not 0 < link.in_use < link.of_card or 0 < link.of_slot <= link.in_use:
        return False
    wider = sum(other.in_use > link.in_use for other in alike)
    if 2 * link.in_use < link.of_card:
        return bool(link.of_slot or wider)
    # Half the lanes is a common design, also in slots that claim more, as those of virtual machines do.
    # So only a card that differs from most of its kind counts.
    return 2 * wider > len(alike) + 1
