"""What Slurm's variables say about the allocation that the launcher runs in."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from launcher.errors import Refused
from launcher.spec.entry import MAX_WORKERS
from launcher.spec.hostlist import HostPattern


@dataclass(frozen=True)
class Allocation:
    job: str
    tasks: dict[str, int]
    """For each node, in Slurm's order."""
    tasks_per_gpu: int | None = None


def read_allocation(env: Mapping[str, str]) -> Allocation | None:
    if not (env.get("SLURM_JOB_ID") and env.get("SLURM_JOB_NODELIST")):
        return None
    try:
        patterns = [
            HostPattern(each) for each in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", env["SLURM_JOB_NODELIST"])
        ]
        if sum(pattern.count() for pattern in patterns) > MAX_WORKERS:
            raise ValueError("too many nodes")
        nodes = [name for pattern in patterns for name in pattern.names()]
        # Without a request for tasks, Slurm reports how many would fit, which on a whole node is all its cores.
        asked = any(name in env for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"))
        counts = _expand_counts(env.get("SLURM_TASKS_PER_NODE", "") if asked else "", len(nodes))
        per_gpu = int(env.get("SLURM_NTASKS_PER_GPU") or 0) or None
    except ValueError as error:
        raise Refused(f"cannot read Slurm's variables: {error}\n  Name the hosts with --resources.") from None
    return Allocation(env["SLURM_JOB_ID"], dict(zip(nodes, counts, strict=True)), per_gpu)


def refuse_one_launcher_per_task(env: Mapping[str, str]) -> None:
    """In an `srun --pty` shell, only the first task has the terminal."""
    is_interactive = "SLURM_PTY_PORT" in env and env.get("SLURM_PROCID") == "0"
    if "SLURM_PROCID" in env and env.get("SLURM_STEP_NUM_TASKS", "1") != "1" and not is_interactive:
        raise Refused(
            f"srun has started {env['SLURM_STEP_NUM_TASKS']} launchers, and each would start every worker\n"
            "  Leave srun out: `launch train.py` in the batch script uses the whole allocation."
        )


def _expand_counts(text: str, nodes: int) -> list[int]:
    """`2(x3),1` is 2, 2, 2, 1."""
    counts = []
    for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [max(1, int(count))] * min(int(times or 1), nodes)
    return (counts + [1] * nodes)[:nodes]
