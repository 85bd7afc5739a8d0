"""Whether a GPU is free to be taken unasked."""

from collections.abc import Container

from launcher import wording
from launcher.planning.busy import describe_holder
from launcher.protocol import Gpu, Inventory

# In a container NVML may list no process, so memory in use counts too. The driver itself takes less than this.
_MOST_USED = 0.25


def obstacles(
    inventory: Inventory, own_run: str = "", in_own_use: Container[str | None] = ()
) -> dict[str, str]:
    """For each UUID, what follows "GPU 1" in a sentence on why it is not free; empty if it is."""
    return {
        gpu["uuid"]: _obstacle(gpu, inventory, own_run, gpu["uuid"] in in_own_use) for gpu in inventory.gpus
    }


def _obstacle(gpu: Gpu, inventory: Inventory, own_run: str, is_in_own_use: bool) -> str:
    if claim := inventory.claims.get(gpu["uuid"]):
        return f"is held by run {claim}"
    for holder in gpu["holders"]:
        may_be_own = holder["run"] == own_run or (is_in_own_use and (holder["user"] is None or holder["run"]))
        if not may_be_own:
            return f"is in use by {describe_holder(holder)}"
    if not (gpu["holders"] or is_in_own_use) and (hidden := hidden_memory(gpu)):
        return f"has {wording.size(hidden)} in use by a process that cannot be seen"
    return ""


def hidden_memory(gpu: Gpu) -> int:
    """For a GPU without holders, the memory in use that a desktop does not explain; 0 if that is little."""
    unexplained = (gpu["used"] or 0) - gpu.get("desktop_memory", 0)
    if unexplained > _MOST_USED * (gpu["total"] or 0):
        return unexplained
    return 0
