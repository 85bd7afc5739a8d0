"""Warnings about a resource file that seems to be written for another scheduler or launcher."""

from collections.abc import Sequence

from launcher import wording
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.spec.schedulers import GRID_ENGINE_LINE, TORQUE_GPU


def dialect_warnings(hosts: Sequence[Host], rules: PlanOptions) -> list[str]:
    first = hosts[0]
    if first.position and GRID_ENGINE_LINE.fullmatch(first.position.text) and not rules.nproc_per_node:
        return [
            "this is a Grid Engine host file, whose slots are cores, so each line means the whole host\n"
            "  For N workers on each host, pass --nproc-per-node N."
        ]
    matches = [TORQUE_GPU.fullmatch(host.name) for host in hosts if not host.gpus]
    if len(matches) == len(hosts) > 1 and all(matches) and (head := matches[0]) and head[2] == "0":
        ids = ",".join(each[2] for each in matches if each and each[1] == head[1])
        return [
            f"{first.name} is taken as a host, but these look like the GPUs in Torque's $PBS_GPUFILE\n"
            f'  If so, pass --resources "$PBS_GPUFILE" inside the job, or write lines like {head[1]}:{ids}'
        ]
    if launch_node_note(hosts):
        return [launch_node_note(hosts)]
    return []


def unused_count_warnings(hosts: Sequence[Host], rules: PlanOptions) -> list[str]:
    """One warning if any host's lines overrule --nproc-per-node. No host need be asked, so it can be said at once."""
    wanted = rules.nproc_per_node
    overruling = [host for host in hosts if (host.slots or len(host.gpus) or wanted) != wanted]
    if not (wanted and overruling):
        return []
    first = overruling[0]
    if first.slots:
        own = f"slots={first.slots}"
    else:
        own = wording.count(len(first.gpus), "GPU id")
    return [
        f"--nproc-per-node {wanted} has no effect on {wording.some([host.label for host in overruling])}: "
        f"a host's own line wins, and {first.label} has {own}\n"
        f"  For {wording.count(wanted, 'worker')} on each, write lines like: {first.label} slots={wanted}"
    ]


def launch_node_note(hosts: Sequence[Host]) -> str:
    """For a first host that is listed once, before others that are repeated."""
    repeats = [len(host.positions) for host in hosts if not (host.gpus or host.slots)]
    if len(repeats) < max(2, len(hosts)) or repeats[0] != 1 or min(repeats[1:]) < 2:
        return ""
    return (
        f"{hosts[0].label} is listed once and the others several times, as LSF lists its launch node\n"
        "  If it is not a compute node, remove the first line."
    )
