"""What to do about a GPU's troubles."""

from collections.abc import Mapping

from launcher.protocol import Inventory, LostGpu, Trouble

_RESET = "See `nvidia-smi -q` there. Leave that GPU out until it has been reset or replaced."
_PASSING_XID = "The GPU needs no reset for this alone. If it happens again, see `dmesg` there."
_REMEDIES = {
    "throttled": "Check its cooling and its power supply: `nvidia-smi -q -d PERFORMANCE,TEMPERATURE`.",
    "pcie": "That slows down transfers. If it stays so under load, and its slot has more lanes, reseat the card.",
}


def remedy_for(kind: str, is_fault: bool) -> str:
    if is_fault:
        return _RESET
    return _REMEDIES.get(kind, _PASSING_XID)


def without(inventory: Inventory, faults: Mapping[str, Trouble]) -> Inventory:
    """The inventory with these cards, given by UUID, among those that cannot be used."""
    avoided = [
        LostGpu(index=gpu["index"], uuid=gpu["uuid"], error="", troubles=[faults[gpu["uuid"]]])
        for gpu in inventory.gpus
        if gpu["uuid"] in faults
    ]
    kept = [gpu for gpu in inventory.gpus if not faults.keys() & {gpu["uuid"], gpu["parent"]}]
    if avoided:
        return inventory._replace(gpus=kept, lost=[*inventory.lost, *avoided])
    return inventory
