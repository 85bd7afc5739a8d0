"""Who else is on the planned GPUs."""

from collections.abc import Sequence

from launcher import wording
from launcher.planning.model import Plan, Worker
from launcher.protocol import Holder, Inventory


def describe_memory(holder: Holder) -> str:
    """The GPU memory that it holds, as a further item of a list; empty if it holds none."""
    if holder["memory"] is None:
        return ", memory unknown"
    if holder["memory"]:
        return f", {wording.size(holder['memory'])}"
    return ""


def describe_holder(holder: Holder) -> str:
    memory = describe_memory(holder)
    if holder["user"] is None:
        return f"pid {holder['pid']} (not visible from here, perhaps in another container{memory})"
    return f"pid {holder['pid']} (user {holder['user']}{memory}): {wording.clip(holder['command'] or '', 60)}"


def claimed_gpus(plan: Plan, claims: Sequence[dict[str, str]]) -> list[str]:
    """`claims` has, for each host, the GPUs that other live runs hold."""
    return [
        f"GPU {worker.gpu} on {worker.host} is held by run {claims[worker.host_index][key]}"
        for worker in _one_for_each_gpu(plan)
        if (key := worker.device.claim or "") in claims[worker.host_index]
    ]


def foreign_holders(plan: Plan, inventories: Sequence[Inventory]) -> list[str]:
    return [
        f"GPU {worker.gpu} on {worker.host} is in use by {describe_holder(holder)}"
        for worker in _one_for_each_gpu(plan)
        for gpu in inventories[worker.host_index].gpus
        if gpu["uuid"] == worker.device.uuid
        for holder in gpu["holders"]
    ]


def _one_for_each_gpu(plan: Plan) -> list[Worker]:
    return list({(w.host_index, w.device.claim): w for w in plan.workers if w.device.claim}.values())
