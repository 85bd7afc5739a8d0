"""`--bind numa`: which CPUs each GPU's workers get."""

from collections.abc import Sequence
from dataclasses import replace

from launcher import wording
from launcher.planning.hosts import Host
from launcher.planning.model import Device
from launcher.protocol import Inventory

_UNKNOWN = "NVML does not say which CPUs are near"
_OUTSIDE = "the job was given none of the CPUs that are near"


def bind(
    hosts: Sequence[Host], inventories: Sequence[Inventory | None], chosen: Sequence[list[Device]]
) -> tuple[list[list[Device]], list[str]]:
    """Each host's devices with their CPUs, and warnings about those that get none."""
    if chosen[0][0].uuid is None:
        return list(chosen), ["--bind numa has no effect, since it needs GPUs that NVML can see"]
    bound = []
    unbound = dict[str, list[str]]()
    for host, inventory, devices in zip(hosts, inventories, chosen, strict=True):
        near = {}
        if inventory:
            near = {gpu["uuid"]: gpu["cpus"] for gpu in inventory.gpus}
        bound.append([replace(device, cpus=near.get(device.uuid or "") or "") for device in devices])
        for device in devices:
            if not (cpus := near.get(device.uuid or "")):
                reason = _UNKNOWN if cpus is None else _OUTSIDE
                unbound.setdefault(reason, []).append(f"{host.label}:{device.id}")
    return bound, [
        f"--bind numa leaves {wording.some(gpus)} unpinned, since {why}" for why, gpus in unbound.items()
    ]
