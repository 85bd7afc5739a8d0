"""Refusing a plain launch on one node of a platform's job, where every node would train by itself."""

import shlex
from collections.abc import Mapping

from launcher.errors import Refused
from launcher.options.record import Options
from launcher.spec.platforms import job_of_several_nodes


def refuse_training_alone(options: Options, env: Mapping[str, str]) -> None:
    hosts_are_chosen = options.resources or options.standalone or options.allocation
    job = job_of_several_nodes(env)
    if job is None or hosts_are_chosen or not options.workload_kind.workers_communicate:
        return
    words = ["launch watch torchrun", job.torchrun_options]
    if options.nproc_per_node:
        words.append(f"--nproc-per-node {options.nproc_per_node}")
    elif "PET_NPROC_PER_NODE" not in env and not options.cpu:
        words.append("--nproc-per-node gpu")
    raise Refused(
        f"{job.sign} shows a job of {job.nodes} nodes, but launch would train on this node alone\n"
        f"  To join them, write: {' '.join(filter(None, [*words, _script(options)]))}\n"
        "  If the nodes reach each other over SSH, run launch on one of them with --resources. "
        "If this node alone is meant, add --standalone."
    )


def _script(options: Options) -> str:
    """The script and its arguments, as torchrun takes them."""
    command = options.command
    if command is None:
        return "SCRIPT"
    flags = {"module": ["-m"], "program": ["--no-python"]}.get(command.kind, [])
    return shlex.join([*flags, command.target, *command.args])
