"""`--gpus N`: which free GPUs to take, or what stands in the way."""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from launcher import wording
from launcher.planning.devices import DeviceChooser
from launcher.planning.hosts import Host
from launcher.planning.model import Device, PlanOptions
from launcher.planning.occupancy import obstacles
from launcher.protocol import Inventory
from launcher.spec.text import refuse_if_any

_MOST_LINES = 12


class Offer(NamedTuple):
    """What one host has for the job."""

    host: Host
    fitting: list[Device]
    """Those that its lines allow, and that are large enough."""
    taken: dict[str, str]
    """For the UUIDs of those that are not free, why."""
    slowed: Container[str | None] = ()
    """The UUIDs of those that are throttled, or have a narrow link."""

    @property
    def free(self) -> list[Device]:
        return [each for each in self.fitting if each.uuid not in self.taken]

    def allows(self, devices: Sequence[Device]) -> list[Device]:
        return list(devices[: self.host.slots])


def offers_of(hosts: Sequence[Host], inventories: Sequence[Inventory], least_memory: int) -> list[Offer]:
    """A GPU that two names lead to counts for the first."""
    chooser = DeviceChooser(PlanOptions(), dry_run=False)
    offers = []
    seen = set[str | None]()
    for host, inventory in zip(hosts, inventories, strict=True):
        listed = []
        if inventory.gpus:
            listed = chooser.choose(replace(host, slots=None, positions=host.positions[:1]), inventory, set())
        # A card that is sold as 16 GB reports a little less.
        fitting = [
            each
            for each in listed
            if each.uuid and each.uuid not in seen and (each.memory or 0) >= 0.9 * least_memory
        ]
        seen.update(each.uuid for each in fitting)
        faults = {
            gpu["uuid"]: each["text"]
            for gpu in inventory.gpus
            for each in gpu["troubles"]
            if each["is_fault"]
        }
        taken = faults | {uuid: why for uuid, why in obstacles(inventory).items() if why}
        offers.append(Offer(host, fitting, taken, {gpu["uuid"] for gpu in inventory.gpus if gpu["troubles"]}))
    refuse_if_any(chooser.mistakes)
    return offers


def pick(offers: Sequence[Offer], count: int) -> dict[int, list[Device]]:
    """For some offers' indices, the GPUs to take; empty if too few are free. Few hosts count more than one model."""
    models = dict.fromkeys(device.name for offer in offers for device in offer.free)

    def choice(model: str | None, takes_slowed: bool) -> dict[int, list[Device]]:
        suitable = [
            [
                d
                for d in offer.free
                if model in (None, d.name) and (takes_slowed or d.uuid not in offer.slowed)
            ]
            for offer in offers
        ]
        return _on_fewest_hosts(list(map(Offer.allows, offers, suitable)), count)

    choices = [
        choice(model, slowed) for some in (models, [None]) for slowed in (False, True) for model in some
    ]
    return min(filter(None, choices), key=len, default={})


def _on_fewest_hosts(free: Sequence[list[Device]], count: int) -> dict[int, list[Device]]:
    """The last host is the smallest that will do, which leaves large ones whole for others."""
    left = {host_index: devices for host_index, devices in enumerate(free) if devices}
    chosen = {}
    while count and left:
        enough = [host_index for host_index, devices in left.items() if len(devices) >= count]
        if enough:
            host_index = min(enough, key=lambda n: len(left[n]))
        else:
            host_index = max(left, key=lambda n: len(left[n]))
        chosen[host_index] = left.pop(host_index)[:count]
        count -= len(chosen[host_index])
    if count:
        return {}
    return dict(sorted(chosen.items()))


def most_possible(offers: Sequence[Offer]) -> int:
    return sum(len(offer.allows(offer.fitting)) for offer in offers)


def describe_offers(offers: Sequence[Offer]) -> list[str]:
    """What is free, and who holds the rest."""
    free = [f"{o.host.label}:{','.join(str(each.id) for each in o.allows(o.free))}" for o in offers if o.free]
    taken = [
        f"GPU {device.id} on {offer.host.label} {why}"
        for offer in offers
        for device in offer.fitting
        if (why := offer.taken.get(device.uuid or ""))
    ]
    more = []
    if len(taken) > _MOST_LINES:
        more.append(f"and {len(taken) - _MOST_LINES} more, which `launch gpus` shows")
    listed = wording.some(free, _MOST_LINES) if free else "none"
    return [f"free: {listed}", *taken[:_MOST_LINES], *more]
