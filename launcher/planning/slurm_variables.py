"""Slurm's variables for workers, as if srun had started each as a task of one step.

In truth they are started by an agent, the only task of a step on one node. Its variables describe that step, and
lack those of the job's request, which srun would have taken for options.
"""

import itertools
import re
from collections.abc import Mapping

from launcher.planning.model import Plan
from launcher.spec.slurm import Allocation

# The variables for binding and for the distribution of tasks are not here, since they hold for no worker.
_REQUEST = re.compile(
    r"SLURM_(GPUS|GPUS_PER_(NODE|SOCKET)|CPUS_PER_(TASK|GPU)|NTASKS_PER_(GPU|CORE|SOCKET)|THREADS_PER_CORE|HINT)"
)
# Scripts take a task's number of GPUs for the number that their own process should use, so it is the worker's.
# The values are like `a100:2`, and in newer releases like `cpu=8,gres/gpu:a100=2`.
_PER_TASK = {
    "SLURM_GPUS_PER_TASK": re.compile(r"(^|[:,])\d+(?=,|$)"),
    "SLURM_TRES_PER_TASK": re.compile(r"(gres[/:]gpu(?::[^,=]+?)?[=:])\d+(?=,|$)"),
}
_JOB_NODES = ("SLURM_JOB_NUM_NODES", "SLURM_JOB_NODELIST", "SLURM_NODELIST")


def of_the_request(own_gpus: int, outer: Mapping[str, str]) -> dict[str, str]:
    """What the job asked for, as a worker with so many GPUs sees it. `outer` is the launcher's environment."""
    variables = {name: value for name, value in outer.items() if _REQUEST.fullmatch(name)}
    for name, gpu_count in _PER_TASK.items():
        if name in outer:
            variables[name] = gpu_count.sub(rf"\g<1>{own_gpus}", outer[name])
    return variables


def of_the_group(plan: Plan, allocation: Allocation, outer: Mapping[str, str]) -> dict[str, str]:
    """The variables that are the same for all workers of a group."""
    node_sizes = []
    for on_host in plan.by_host:
        if on_host[0].alone:
            node_sizes += [1] * len(on_host)
        else:
            node_sizes.append(len(on_host))
    variables = {
        "SLURM_NTASKS": str(plan.world_size),
        "SLURM_NPROCS": str(plan.world_size),
        "SLURM_STEP_NUM_TASKS": str(plan.world_size),
        "SLURM_NNODES": str(len(node_sizes)),
        "SLURM_STEP_NUM_NODES": str(len(node_sizes)),
        "SLURM_TASKS_PER_NODE": _compressed(node_sizes),
        "SLURM_STEP_TASKS_PER_NODE": _compressed(node_sizes),
        "SLURM_STEP_NODELIST": plan.node_list,
    }
    if [host.name for host in plan.hosts] == list(allocation.tasks):
        return variables | {name: outer[name] for name in _JOB_NODES if name in outer}
    # submitit and many scripts look for rank 0 on the first of the job's nodes, and divide the tasks by their number.
    return variables | {
        "SLURM_JOB_NUM_NODES": str(len(plan.hosts)),
        "SLURM_JOB_NODELIST": plan.node_list,
        "SLURM_NODELIST": plan.node_list,
    }


def of_the_rank(position: Mapping[str, str]) -> dict[str, str]:
    """`position` has the worker's variables as torchrun spells them."""
    first = int(position["RANK"]) - int(position["LOCAL_RANK"])
    on_its_node = range(first, first + int(position["LOCAL_WORLD_SIZE"]))
    return {
        "SLURM_PROCID": position["RANK"],
        "SLURM_LOCALID": position["LOCAL_RANK"],
        "SLURM_NODEID": position["GROUP_RANK"],
        "SLURM_NTASKS_PER_NODE": position["LOCAL_WORLD_SIZE"],
        "SLURM_GTIDS": ",".join(map(str, on_its_node)),
    }


def _compressed(counts: list[int]) -> str:
    """2, 2, 2, 1 is `2(x3),1`."""
    parts = []
    for count, repeats in itertools.groupby(counts):
        times = len(list(repeats))
        parts.append(f"{count}(x{times})" if times > 1 else str(count))
    return ",".join(parts)
