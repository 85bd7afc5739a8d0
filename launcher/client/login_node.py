"""Reaching a launcher on a Slurm node from a login node, through a step in its job."""

import asyncio
from typing import Any

from launcher import protocol as p
from launcher.common import debuglog
from launcher.hosts import oneshot
from launcher.planning.hosts import Host
from launcher.record.runs import Run
from launcher.spec.slurm import Allocation
from launcher.transport.dialer import ConnectOptions, Dialer
from launcher.transport.script import Startup
from launcher.transport.srun import without_container
from launcher.transport.stream import HostError


def ask_through_slurm(run: Run, request: dict[str, Any], patience: float) -> dict[str, Any] | None:
    """The launcher's answer; None if it gives none."""
    about = run.about
    if not (about.slurm_job and about.slurm_node and about.launcher_python):
        return None
    allocation = Allocation(about.slurm_job, {about.slurm_node: 1})
    # The launcher runs outside its workers' container, which may also take minutes to start.
    access = ConnectOptions("slurm", srun_args=without_container(about.srun_args), allocation=allocation)
    dialer = Dialer(access, Host(about.slurm_node), Startup(about.launcher_python))
    with debuglog.suppress(HostError):
        answer = asyncio.run(oneshot.ask(dialer, p.AskLauncher(run.id, request, patience), patience + 5))
        if isinstance(answer, p.LauncherAnswer):
            return answer.answer
        return None
    return None
