"""The messages that start workers."""

import os
from collections.abc import Sequence
from functools import cached_property

from launcher import protocol as p
from launcher.diagnosis.events import Assigned
from launcher.hosts.link import Link
from launcher.options.record import Options
from launcher.planning import environment, slurm_variables
from launcher.planning.model import Plan, Worker
from launcher.planning.network import Route


class StartBuilder:
    """For one attempt. `shared` goes to every worker of a group, and `terminal_variables` to all who lack them."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        routes: Sequence[Route],
        rendezvous: environment.Rendezvous,
        shared: dict[str, str],
        terminal_variables: dict[str, str],
        resumes: bool,
        may_restart: bool,
    ) -> None:
        self.routes = routes
        self._plan = plan
        self._options = options
        self._shared = shared
        self.rendezvous = rendezvous
        self.terminal_variables = terminal_variables
        self.extra_args = options.restart_args if resumes else ()
        self._standby = options.standby and may_restart

    @cached_property
    def _positions(self) -> list[dict[str, str]]:
        """Each worker's variables as a member of the group."""
        return environment.group_variables(self._plan)

    def for_group(self, link: Link) -> p.Start:
        options = self._options
        on_host = self._plan.by_host[link.index]
        route = self.routes[link.index]
        allocation = link.dialer.access.allocation
        slurm: dict[str, str] = {}
        if allocation and link.dialer.transport.is_slurm_step:
            slurm = slurm_variables.of_the_group(self._plan, allocation, os.environ)
        workers = []
        for worker in on_host:
            position = self._positions[worker.number]
            if slurm:
                position = position | slurm | slurm_variables.of_the_rank(position)
            lead = [f"--local_rank={position['LOCAL_RANK']}"] if options.local_rank_arg else []
            workers.append(self._spec(link, worker, position, lead, self.extra_args, None))
        start = self._start(link, workers, self._shared | self.chosen_network(link), route.defaults())
        return start._replace(stdin=0) if options.stdin else start

    def chosen_network(self, link: Link) -> dict[str, str]:
        """An interface that was asked for by name beats a variable that the host's profile happens to set."""
        options = self._options
        if not (options.interface or link.host.settings.keys() & {"interface", "address"}):
            return {}
        return {
            name: value
            for name, value in self.routes[link.index].defaults().items()
            if name not in options.env
        }

    def for_task(self, link: Link, assigned: Assigned, args: Sequence[str]) -> p.Start:
        task = assigned.task
        lead = ["--local_rank=0"] if self._options.local_rank_arg else []
        spec = self._spec(
            link, self._plan.workers[assigned.worker], {"LAUNCH_TASK": str(task)}, lead, args, task
        )
        return self._start(link, [spec], {}, {})._replace(
            independent=True, tries=assigned.tries, timeout=self._options.task_timeout
        )

    def _spec(
        self,
        link: Link,
        worker: Worker,
        env: dict[str, str],
        lead: list[str],
        args: Sequence[str],
        task: int | None,
    ) -> p.WorkerSpec:
        assert self._options.command
        argv = [*self._options.command.start(link.hello), *lead, *self._options.command.args, *args]
        env = env | environment.own_variables(self._plan, worker)
        if link.dialer.transport.is_slurm_step:
            request = slurm_variables.of_the_request(int(worker.device.is_gpu), os.environ)
            env |= {name: value for name, value in request.items() if name not in self._options.env}
        return p.WorkerSpec(
            number=worker.number,
            rank=worker.rank,
            argv=argv,
            env=env,
            gpu=worker.device.uuid,
            task=task,
            cpus=worker.device.cpus,
        )

    def _start(
        self, link: Link, workers: list[p.WorkerSpec], env: dict[str, str], defaults: dict[str, str]
    ) -> p.Start:
        options = self._options
        defaults = (
            environment.host_defaults(self._plan.by_host[link.index]) | defaults | self.terminal_variables
        )
        return p.Start(
            workers,
            env,
            defaults,
            options.probe,
            list(options.preload),
            independent=False,
            standby=self._standby,
        )
