"""A plan in words."""

from launcher import wording
from launcher.plan.model import Plan, Worker


def summarise(plan: Plan) -> str:
    on_gpus = plan.workers[0].device.is_gpu
    hosts = [
        f"{host.label}{_share(crew, len(plan.hosts))}"
        for host, crew in zip(plan.hosts, plan.by_host, strict=True)
    ]
    return f"{wording.count(plan.world_size, 'GPU worker' if on_gpus else 'CPU worker')} on {wording.some(hosts, 4)}"


def _share(crew: tuple[Worker, ...], hosts: int) -> str:
    indices = [worker.gpu for worker in crew if isinstance(worker.gpu, int)]
    if len(indices) == len(crew):
        return f" (GPU {wording.spans(indices)})"
    return f" ({len(crew)})" if hosts > 1 else ""


def listing(plan: Plan) -> str:
    """One line for each worker however wide, so that it can be searched."""
    rows = [("rank", "host", "local rank", "device")]
    rows += [
        (str(w.rank), plan.hosts[w.host_index].label, str(w.local_rank), _device(w)) for w in plan.workers
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = [
        f"{r:>{widths[0]}}  {h:<{widths[1]}}  {local:>{widths[2]}}  {device}" for r, h, local, device in rows
    ]
    return "\n".join(
        [*lines, f"{wording.count(plan.world_size, 'worker')} on {wording.count(len(plan.hosts), 'host')}"]
    )


def _device(worker: Worker) -> str:
    if not worker.device.is_gpu:
        return "CPU"
    name = (
        "a GPU" if worker.gpu is None else f"GPU {worker.gpu}" if isinstance(worker.gpu, int) else worker.gpu
    )
    return f"{name} ({worker.device.name if worker.verified else 'not verified'})"
