"""Platforms that start the same command on each node, and what their variables say about the job."""

import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

from launcher.common import debuglog
from launcher.probe.rank_variables import number


class PlatformJob(NamedTuple):
    """A job whose nodes a platform has started."""

    sign: str
    """The variable that shows it."""
    nodes: int
    torchrun_options: str
    """Those with which torchrun joins it, as a shell line. Empty where torchrun reads the variables itself."""


def job_of_several_nodes(env: Mapping[str, str]) -> PlatformJob | None:
    readers: list[Callable[[Mapping[str, str]], PlatformJob | None]] = [
        _kubeflow,
        _sagemaker,
        _vertex,
        _skypilot,
        _runpod,
        _volcano,
    ]
    for read in readers:
        with debuglog.suppress(ValueError, KeyError, TypeError, IndexError, AttributeError):
            job = read(env)
            if job and job.nodes > 1:
                return job
    return None


def _static(nodes: object, rank: object, address: object, port: object) -> str:
    return f"--nnodes {nodes} --node-rank {rank} --master-addr {address} --master-port {port}"


def _kubeflow(env: Mapping[str, str]) -> PlatformJob | None:
    """An elastic job has MIN:MAX."""
    if "PET_NNODES" not in env:
        return None
    return PlatformJob("PET_NNODES", int(env["PET_NNODES"].rpartition(":")[2]), "")


def _sagemaker(env: Mapping[str, str]) -> PlatformJob | None:
    if "SM_HOSTS" not in env:
        return None
    hosts = json.loads(env["SM_HOSTS"])
    rank = hosts.index(env["SM_CURRENT_HOST"])
    return PlatformJob("SM_HOSTS", len(hosts), _static(len(hosts), rank, hosts[0], 7777))


def _vertex(env: Mapping[str, str]) -> PlatformJob | None:
    """Its third and fourth pools hold reduction servers and evaluators, which do not train."""
    if "CLUSTER_SPEC" not in env:
        return None
    spec = json.loads(env["CLUSTER_SPEC"])
    first_ranks = {"workerpool0": 0, "workerpool1": 1}
    if spec["task"]["type"] not in first_ranks:
        return None
    nodes = 1 + len(spec["cluster"].get("workerpool1", ()))
    rank = first_ranks[spec["task"]["type"]] + spec["task"]["index"]
    address, _, port = spec["cluster"]["workerpool0"][0].rpartition(":")
    return PlatformJob("CLUSTER_SPEC", nodes, _static(nodes, rank, address, port))


def _skypilot(env: Mapping[str, str]) -> PlatformJob | None:
    first = '"$(echo "$SKYPILOT_NODE_IPS" | head -n 1)"'
    options = _static("$SKYPILOT_NUM_NODES", "$SKYPILOT_NODE_RANK", first, 29500)
    return PlatformJob("SKYPILOT_NUM_NODES", number(env, "SKYPILOT_NUM_NODES") or 0, options)


def _runpod(env: Mapping[str, str]) -> PlatformJob | None:
    if not {"PRIMARY_ADDR", "NODE_RANK"} <= env.keys():
        return None
    options = _static("$NUM_NODES", "$NODE_RANK", "$PRIMARY_ADDR", "$PRIMARY_PORT")
    return PlatformJob("NUM_NODES", number(env, "NUM_NODES") or 0, options)


def _volcano(env: Mapping[str, str]) -> PlatformJob | None:
    """Its RANK and WORLD_SIZE count pods. With a LOCAL_RANK they would be those of a launcher's worker."""
    if not {"KUBERNETES_SERVICE_HOST", "RANK", "MASTER_ADDR"} <= env.keys() or "LOCAL_RANK" in env:
        return None
    options = _static("$WORLD_SIZE", "$RANK", "$MASTER_ADDR", "$MASTER_PORT")
    return PlatformJob("WORLD_SIZE", number(env, "WORLD_SIZE") or 0, options)
