"""Telling the user of a plain launch what to write, when it should have been `launch watch`."""

import shlex

from launcher import protocol as p
from launcher.hosts.env import Say
from launcher.options.record import Command, Options
from launcher.planning.model import Plan
from launcher.render.watch_advice import describe_own_ranks, describe_unused_config

_STARTS = {"script": ["python"], "module": ["python", "-m"], "program": []}
_ACCELERATE_STARTS = {"script": [], "module": ["-m"], "program": ["--no_python"]}
# Without them accelerate would run a separate job on each.
_ACCELERATE_ON_HOSTS = (
    "--num_machines {nnodes} --machine_rank {node_rank} --num_processes {world_size} "
    "--main_process_ip {master_addr} --main_process_port {master_port}"
)


class WatchAdvice:
    """Gives each of its warnings once in a run, however many workers and attempts give cause for it."""

    def __init__(self, options: Options, say: Say) -> None:
        self._options = options
        self._say = say
        self._given: set[type[p.Message]] = set()

    def take(self, report: p.StartsOwnRanks | p.UnusedAccelerateConfig, host: str, plan: Plan) -> None:
        command = self._options.command
        if command is None or command.kind not in _STARTS or type(report) in self._given:
            return
        self._given.add(type(report))
        if isinstance(report, p.UnusedAccelerateConfig):
            self._say(describe_unused_config(report, host, self._with_accelerate(command, plan)), "warning")
        elif remedy := self._with_watch(command, plan):
            self._say(describe_own_ranks(report, plan.world_size, remedy), "warning")

    def _with_watch(self, command: Command, plan: Plan) -> str | None:
        """None for a task that has one worker, which is free to run a launcher."""
        options = self._options
        if options.independent or (options.is_task and plan.world_size == 1):
            return None
        if options.is_task:
            return (
                "With --gpus-per-task, launch starts each task's ranks. Give it the training script itself."
            )
        return self._write(shlex.join([*_STARTS[command.kind], command.target, *command.args]))

    def _with_accelerate(self, command: Command, plan: Plan) -> str:
        if self._options.independent or self._options.is_task:
            return "Make those choices in the script, or set accelerate's variables with --env."
        words = ["accelerate launch"]
        if len(plan.hosts) > 1:
            words.append(_ACCELERATE_ON_HOSTS)
        words.append(shlex.join([*_ACCELERATE_STARTS[command.kind], command.target, *command.args]))
        return self._write(" ".join(words))

    def _write(self, command_line: str) -> str:
        return " ".join(["Write: launch watch", *self._options.options_for_watching, command_line])
