"""What is wrong with a set of hosts, for `launch check`."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher import wording
from launcher.planning.busy import describe_holder
from launcher.planning.devices import LOST_GPU_REMEDY, describe_lost
from launcher.planning.health import remedy_for

_SMALL_SHM = 1 << 30
_LOW_MEMLOCK = 1 << 30

HostFacts = dict[str, Any]


class ProblemKind(enum.Enum):
    """Marks the problems that other code must recognise."""

    NO_TORCH = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Problem:
    """One thing that `launch check` has found wrong, with its remedy."""

    level: str
    """`error` if a launch would fail, else `warning`."""
    hosts: list[str]
    problem: str
    remedy: str
    kind: ProblemKind = ProblemKind.OTHER

    def to_json(self) -> dict[str, Any]:
        return {"level": self.level, "hosts": self.hosts, "problem": self.problem, "remedy": self.remedy}


class _HostProblem(NamedTuple):
    """A problem without its host, so that hosts with the same one can be grouped."""

    level: str
    problem: str
    remedy: str
    kind: ProblemKind = ProblemKind.OTHER


def find_problems(hosts: Sequence[HostFacts], uses_gpus: bool) -> list[Problem]:
    """Hosts with the same problem share an entry."""
    alike: dict[_HostProblem, list[str]] = {}
    for host in hosts:
        for found in _on_one_host(host, uses_gpus):
            alike.setdefault(found, []).append(host["host"])
    own = [Problem(each.level, names, each.problem, each.remedy, each.kind) for each, names in alike.items()]
    return own + list(_between_hosts(hosts, uses_gpus))


def _on_one_host(host: HostFacts, uses_gpus: bool) -> Iterator[_HostProblem]:
    errors = host["errors"]
    if not host.get("torch"):
        why = errors.get("torch", "it is not installed")
        yield _HostProblem(
            "error",
            f"{host['interpreter']} cannot import torch: {why}",
            "Install it, or choose --python or --setup.",
            ProblemKind.NO_TORCH,
        )
    elif uses_gpus and not host["cuda"]:
        yield _HostProblem(
            "error", f"torch {host['torch']} is a CPU build", "Install a CUDA build, or use --cpu."
        )
    if "horovod" in errors or host.get("horovod_gloo") is False:
        why = errors.get("horovod", "it was built without Gloo")
        yield _HostProblem(
            "warning",
            f"Horovod is installed but unusable: {why}",
            "If you use it, run scripts/install-horovod.",
        )
    if host["lost_gpus"]:
        yield _HostProblem("warning", describe_lost(host["lost_gpus"]), LOST_GPU_REMEDY)
    for gpu in host["gpus"]:
        for trouble in gpu["troubles"]:
            remedy = remedy_for(trouble["kind"], trouble["is_fault"])
            yield _HostProblem("warning", f"GPU {gpu['index']} {trouble['text']}", remedy)
        for holder in gpu["holders"]:
            yield _HostProblem(
                "warning",
                f"GPU {gpu['index']} is in use by {describe_holder(holder)}",
                "Pick others, or --wait-for-gpus.",
            )
    if host["shm"] and host["shm"]["free"] < _SMALL_SHM:
        problem = (
            f"/dev/shm has only {wording.size(host['shm']['free'])} free, which DataLoaders and NCCL need"
        )
        yield _HostProblem("warning", problem, "Enlarge it, for instance with docker run --shm-size=8g.")
    if host["infiniband"] and not host["verbs"]:
        problem = "there is InfiniBand hardware, but no usable /dev/infiniband/uverbs*, so NCCL will fall back on TCP"
        yield _HostProblem(
            "warning", problem, "Load ib_uverbs, or give the container --device /dev/infiniband."
        )
    if host["infiniband"] and host["memlock"] is not None and host["memlock"] < _LOW_MEMLOCK:
        problem = f"the memlock limit is {wording.size(host['memlock'])}, too low for InfiniBand"
        yield _HostProblem(
            "warning",
            problem,
            "Set it to unlimited in /etc/security/limits.conf, or with --ulimit memlock=-1.",
        )
    for run, command in host["cleanup_commands"].items():
        yield _HostProblem(
            "warning", f"processes of the dead run {run} are still running", f"To end them: {command}"
        )


def _between_hosts(hosts: Sequence[HostFacts], uses_gpus: bool) -> Iterator[Problem]:
    same = "Use one environment on every host."
    comparisons: list[tuple[str, Callable[[HostFacts], str | None], str, str]] = [
        ("Python", lambda host: host["python"].rpartition(".")[0], "warning", same),
        ("torch", lambda host: host.get("torch"), "warning", same),
        ("Horovod", lambda host: host.get("horovod") or "none", "warning", same),
        ("NCCL", lambda host: host.get("nccl"), "error" if uses_gpus else "warning", same),
        ("the script", lambda host: host["script"], "warning", "Copy it to every host, or use --sync."),
    ]
    for what, value_of, level, remedy in comparisons:
        yield from _differences(what, [(value_of(host), host["host"]) for host in hosts], level, remedy)
    models = [(gpu["name"], host["host"]) for host in hosts for gpu in host["gpus"] if uses_gpus]
    yield from _differences(
        "the GPU model", models, "warning", "The slowest GPU slows down the whole job. Use GPUs of one model."
    )


def _differences(
    what: str, values: list[tuple[str | None, str]], level: str, remedy: str
) -> Iterator[Problem]:
    having: dict[str, list[str]] = {}
    for value, host in dict.fromkeys(values):
        if value:
            having.setdefault(value, []).append(host)
    if len(having) > 1:
        listed = "; ".join(f"{value} on {wording.some(names, 3)}" for value, names in having.items())
        yield Problem(level, [], f"{what} differs: {listed}", remedy)
