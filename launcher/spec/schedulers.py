"""PBS, Torque, LSF and Grid Engine: their jobs' variables, and their files of hosts."""

import os
import re
from collections.abc import Mapping

# Each scheduler, the variable that shows one of its jobs, and those that may name the job's hosts.
_SCHEDULERS = (
    ("PBS", "PBS_JOBID", ("PBS_GPUFILE", "PBS_NODEFILE")),
    ("LSF", "LSB_JOBID", ("LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE")),
    ("Grid Engine", "PE_HOSTFILE", ("PE_HOSTFILE",)),
)
GRID_ENGINE_LINE = re.compile(r"\s*([\w.-]+)\s+([0-9]{1,5})\s+[\w.-]+@[\w.-]+(?:\s+\S+)?\s*")
TORQUE_GPU = re.compile(r"([\w.-]+)-gpu([0-9]{1,3})")


def unused_allocation(environment: Mapping[str, str]) -> str:
    """A warning for a launch without hosts inside such a job; else nothing."""
    for scheduler, sign, variables in _SCHEDULERS:
        files = [name for name in variables if os.path.isfile(environment.get(name, ""))]
        if sign in environment and (files := [name for name in files if os.path.getsize(environment[name])]):
            if files[0] == "PBS_GPUFILE":
                count = ""
            else:
                count = " --nproc-per-node N, where N is the number of GPUs per host"
            return (
                f"this is a {scheduler} job, but only this machine is used\n"
                f'  For its hosts, add: --resources "${files[0]}"{count}\n'
                "  --standalone says that this machine alone is meant."
            )
    return ""


def is_torques_gpu_file(path: str, environment: Mapping[str, str]) -> bool:
    """By its text alone it cannot be told, since a host may well be named node1-gpu0."""
    return "PBS_GPUFILE" in environment and os.path.realpath(path) == os.path.realpath(
        environment["PBS_GPUFILE"]
    )


def from_torques_gpu_file(text: str) -> str:
    return TORQUE_GPU.sub(r"\1:\2", text)
