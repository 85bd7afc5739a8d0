"""Describing a run for its run.json."""

import os
import sys
from typing import Any

from launcher.common import identity
from launcher.hosts.dialing import chosen_python, fallback_python
from launcher.options.record import Options
from launcher.planning.hosts import Host
from launcher.version import __version__


def describe_run(
    run_id: str,
    started: float,
    options: Options,
    hosts: list[Host],
    synced: dict[str, str],
    folders: dict[str, tuple[str, float]],
) -> dict[str, Any]:
    """run.json, from which other commands find the hosts again. No variable and no setup command is kept."""
    access, command, job = options.access, options.command, options.slurm
    fallback = fallback_python(options)
    return {
        "run_id": run_id,
        "version": __version__,
        "started": started,
        "launcher_host": os.uname().nodename,
        "launcher_pid": os.getpid(),
        "launcher": identity.of_this_process(),
        "survive": options.survive,
        "command": [command.target, *command.args] if command else [],
        "name": options.name,
        "words": options.words,
        "tasks": len(options.tasks or ()),
        "synced": synced,
        "origin": options.origin,
        "transport": access.transport,
        "ssh_config": access.ssh_config,
        "wrap": access.wrap,
        "srun_args": access.srun_args,
        "slurm_job": (job and job.id) or (access.allocation and access.allocation.job),
        "slurm_array_id": job and job.array_id,
        "slurm_restarts": job.restarts if job else 0,
        "slurm_cluster": job and job.cluster,
        "slurm_node": job and job.node,
        "launcher_python": sys.executable,
        "hosts": [
            {"name": host.name, "user": host.user, "port": host.port}
            | {"python": chosen_python(host, options) or fallback, "slurm": access.is_allocated(host)}
            | dict(zip(("folder", "since"), folders.get(host.label, ()), strict=False))
            for host in hosts
        ],
    }
