"""A plan in words."""

from launcher import wording
from launcher.planning.model import Plan, Worker
from launcher.render.table import table


def summarise(plan: Plan) -> str:
    hosts = [
        f"{host.label}{_share(on_host, len(plan.hosts))}"
        for host, on_host in zip(plan.hosts, plan.by_host, strict=True)
    ]
    workers = wording.count(plan.world_size, "GPU worker" if plan.uses_gpus else "CPU worker")
    return f"{workers} on {wording.some(hosts, 4)}"


def _share(on_host: tuple[Worker, ...], hosts: int) -> str:
    indices = [worker.gpu for worker in on_host if isinstance(worker.gpu, int)]
    if len(indices) == len(on_host):
        return f" (GPU {wording.spans(indices)})"
    if hosts > 1:
        return f" ({len(on_host)})"
    return ""


def listing(plan: Plan) -> str:
    """One line for each worker however wide, so that it can be searched."""
    rows = [
        (w.rank, plan.hosts[w.host_index].label, w.local_rank, _device(w), w.device.cpus or None)
        for w in plan.workers
    ]
    total = f"{wording.count(plan.world_size, 'worker')} on {wording.count(len(plan.hosts), 'host')}"
    return "\n".join([*table(("rank", "host", "local rank", "device", "CPUs"), rows), total])


def _device(worker: Worker) -> str:
    if not worker.device.is_gpu:
        return "CPU"
    if worker.gpu is None:
        name = "a GPU"
    elif isinstance(worker.gpu, int):
        name = f"GPU {worker.gpu}"
    else:
        name = worker.gpu
    if not worker.verified:
        return f"{name} (not verified)"
    return f"{name} ({worker.device.name})"
