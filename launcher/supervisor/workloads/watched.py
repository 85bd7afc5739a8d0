"""The workload of `launch watch`."""

import os
from collections.abc import Container

from launcher import protocol as p
from launcher.diagnosis.command_watch import CommandWatch
from launcher.diagnosis.evidence import BlindSpot
from launcher.diagnosis.watch import Watch
from launcher.diagnosis.watched_state import WatchedState
from launcher.hosts.link import Link
from launcher.options.record import Options
from launcher.output.console import Console
from launcher.planning import slurm_variables, watching
from launcher.record.folder import host_log
from launcher.supervisor.journal import Journal
from launcher.supervisor.workloads.starts import StartBuilder


class WatchedCommand:
    """Starts the user's command once on each host. The command starts the ranks, and decides what a crash leads to."""

    fails_as_one = True
    output_is_by_rank = False

    def __init__(self, options: Options, console: Console, journal: Journal, starts: StartBuilder) -> None:
        assert isinstance(journal.state, WatchedState)
        self.sources = len(journal.state.plan.workers)
        self._options = options
        self._console = console
        self._journal = journal
        self._state = journal.state
        self._starts = starts

    @property
    def objection_to_profiling(self) -> str:
        if not self._state.shown:
            return "the command has started no rank yet\n  Try again once the job trains."
        if not self._state.running_ranks:
            return "no rank is running at the moment\n  Try again once the command's next job trains."
        if len(self._state.shown) > 1:
            return "the command is running several jobs at once\n  Try again when only one is left."
        return ""

    def watch(self, told: set[BlindSpot]) -> Watch:
        return CommandWatch(self._state, told)

    def advance(self, unstarted: Container[int]) -> None:
        if not unstarted:
            return
        for link in self._journal.links:
            if link.index in unstarted:
                link.send(self._start_for(link))

    def stop_task(self, task: int) -> str:
        return "this run is one command, and has no tasks\n  Leave --task out."

    def forward(self, signum: int) -> None:
        """Every worker runs below an agent, so there is nobody else to tell."""

    def wind_down(self, hurry: bool) -> bool:
        return False

    def logs_of(self, source: int) -> list[str]:
        return [host_log(source)]

    def _start_for(self, link: Link) -> p.Start:
        options = self._options
        command = options.command
        assert command
        plan = self._state.planned
        place = watching.place_in_the_job(plan, link.index, self._starts.rendezvous)
        gpus = watching.planned_gpus(plan, link.index)
        counts = options.nproc_per_node, options.gpus, options.min_workers, link.host.slots, link.host.gpus
        env = {
            "LAUNCH_RANK": str(link.index),
            "LAUNCH_RESTART_COUNT": str(self._journal.number),
            **watching.node_variables(place, has_a_count=any(counts)),
            **watching.device_variables(gpus, options.cpu),
            **self._slurm_variables(link),
        }
        words = [command.target, *command.args, *self._starts.extra_args]
        spec = p.WorkerSpec(
            number=link.index,
            rank=link.index,
            argv=watching.with_placeholders_filled(words, place),
            env=env,
            gpu=None,
            task=None,
            cpus="",
        )
        defaults = {"PYTHONUNBUFFERED": "1"} | self._starts.routes[link.index].defaults()
        terminal = self._terminal()
        if terminal is None:
            defaults |= self._starts.terminal_variables
        has_a_timeout = bool(options.stall_timeout or options.progress_timeout)
        return p.Start(
            [spec],
            self._starts.chosen_network(link),
            defaults,
            probe=True,
            preload=[],
            independent=False,
            stdin=0 if options.stdin else None,
            watching=p.Watching(
                gpus=gpus, terminal=terminal, expects_ranks=has_a_timeout or self.sources > 1
            ),
        )

    def _slurm_variables(self, link: Link) -> dict[str, str]:
        """As if `srun --ntasks-per-node 1` had started the command."""
        allocation = link.dialer.access.allocation
        if not (allocation and link.dialer.transport.is_slurm_step):
            return {}
        node = str(link.index)
        position = {"RANK": node, "GROUP_RANK": node, "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        gpus = sum(worker.device.is_gpu for worker in self._state.planned.by_host[link.index])
        variables = {
            **slurm_variables.of_the_request(gpus, os.environ),
            **slurm_variables.of_the_group(self._state.plan, allocation, os.environ),
            **slurm_variables.of_the_rank(position),
        }
        return {name: value for name, value in variables.items() if name not in self._options.env}

    def _terminal(self) -> p.Terminal | None:
        """A single host's output passes unchanged, so its command may draw on our terminal as on its own."""
        streams = [stream for stream, is_terminal in self._console.is_terminal.items() if is_terminal]
        if self.sources > 1 or not streams:
            return None
        return p.Terminal(streams=streams, columns=self._console.width(), lines=self._console.height())
