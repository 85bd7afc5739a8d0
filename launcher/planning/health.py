"""What to do about a GPU's troubles."""

from collections.abc import Mapping

from launcher.protocol import Inventory, LostGpu, Trouble

_RESET = "See `nvidia-smi -q` there. Leave that GPU out until it has been reset or replaced."
_REMEDIES = {
    "throttled": "Check its cooling and its power supply: `nvidia-smi -q -d PERFORMANCE,TEMPERATURE`.",
    "pcie": "If it stays so under load, have the card reseated. It slows down transfers.",
}


def remedy_for(kind: str) -> str:
    return _REMEDIES.get(kind, _RESET)


def without(inventory: Inventory, faults: Mapping[str, Trouble]) -> Inventory:
    """The inventory with these cards, given by UUID, among those that cannot be used."""
    avoided = [
        LostGpu(index=gpu["index"], uuid=gpu["uuid"], error="", troubles=[faults[gpu["uuid"]]])
        for gpu in inventory.gpus
        if gpu["uuid"] in faults
    ]
    kept = [gpu for gpu in inventory.gpus if not faults.keys() & {gpu["uuid"], gpu["parent"]}]
    return inventory._replace(gpus=kept, lost=[*inventory.lost, *avoided]) if avoided else inventory
