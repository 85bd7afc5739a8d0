"""`launch [OPTIONS] SCRIPT`, and its dry run."""

import asyncio
import dataclasses
import os
import sys
import textwrap
from collections.abc import Mapping, Sequence

from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.command_list import COMMANDS
from launcher.cli.defaults import Defaults, add_defaults_option, read_defaults
from launcher.cli.detach import Release, detached
from launcher.cli.parser import Parser
from launcher.cli.supervise import supervise
from launcher.client.dry_run import dry_run
from launcher.errors import Refused
from launcher.hosts.dialing import load_hosts
from launcher.hosts.syncing import select_files
from launcher.options.record import Options
from launcher.output.console import Console
from launcher.planning.dialects import unused_count_warnings
from launcher.planning.environment import forwarded
from launcher.planning.hosts import Host
from launcher.planning.text import listing
from launcher.spec.schedulers import unused_allocation
from launcher.supervisor.context import open_context
from launcher.supervisor.job import Job
from launcher.transport.here import current_folder
from launcher.version import __version__

_HELP = """\
usage: launch [OPTIONS] SCRIPT [ARGS...]
       launch COMMAND [--help]

Start and look after distributed PyTorch or Horovod training.
Without options, SCRIPT gets one worker for each GPU of this machine.

common options (--help-all has the rest):
  --resources FILE     a line for each host: gpu1, me@gpu2:0,1 or gpu3 slots=4
  --hosts LINES        the same inline: 'gpu1:0,1 gpu2'
  --gpus N             take any N free GPUs; --wait-for-gpus waits for them
  --nproc-per-node N   so many workers on each host; with --cpu, on its CPUs
  --sync               copy this folder to hosts that cannot see it
  --setup COMMAND      run this on each host first, such as 'conda activate ml'
  --env NAME[=VALUE]   a variable for every worker
  --each FILE          a sweep: run SCRIPT once for each line of arguments
  --max-restarts N     start again after a failure
  --name NAME          a name for the run
  --detach             return once the workers run
  --dry-run            list the planned workers, and start none

{commands}"""
_EXAMPLES = """\
examples:
  launch train.py --lr 0.1                   one worker for each GPU here
  launch --resources resource_info train.py  on the hosts in that file
  launch --resources resource_info --dry-run
  launch --cpu --nproc-per-node 2 -m mypackage.train
"""


def main(words: list[str]) -> int:
    return launch(*make_parser().split(words))


def launch(ours: list[str], script: list[str], only_tasks: Mapping[int, Sequence[str]] | None = None) -> int:
    """`only_tasks` has the arguments of those that `launch retry` runs again."""
    parser = make_parser()
    if {"-h", "--help"} & set(ours):
        print(
            _HELP.format(
                commands=textwrap.fill(f"commands: {', '.join(COMMANDS)}", 79, subsequent_indent="  ")
            )
        )
        return 0
    defaults = read_defaults(parser, ours, parser)
    if "--dry-run" in ours:
        defaults = defaults.guarded()
    parsed = parser.parse_args([*defaults.words, *ours])
    try:
        options = shared.read_options(parsed, script, only_tasks)
    except Refused as error:
        raise (
            Refused(f"{error}\n  Some of the options are from {defaults.file}.") if defaults.file else error
        ) from None
    options = options._replace(config=defaults.file)
    if options.tasks:
        options = options._replace(words=recordable(ours, script))
    if not (parsed.resources or parsed.standalone or options.access.allocation) and (
        note := unused_allocation(os.environ)
    ):
        terminal.say(note, "warning")
    if parsed.dry_run:
        return _dry_run(options, defaults, parsed.resources, parsed.json)
    if parsed.json:
        raise Refused("--json goes with --dry-run\n  For a run's result, use `launch report --json`.")
    if options.command is None:
        raise Refused("no script was given\n  Usage: launch [OPTIONS] SCRIPT [ARGS...]. See `launch --help`.")
    if parsed.detach:
        quiet = options._replace(show_ranks=())
        return detached(lambda release: asyncio.run(_launch(quiet, defaults, parsed.resources, release)))
    return asyncio.run(_launch(options, defaults, parsed.resources))


def make_parser() -> Parser:
    commands = "".join(f"  {name:<12}{purpose}\n" for name, purpose in COMMANDS.items())
    parser = Parser(
        "launch",
        "Start and look after distributed PyTorch or Horovod training.",
        usage="launch [OPTIONS] SCRIPT [ARGS...]\n       launch COMMAND [--help]",
        epilog=f"commands:\n{commands}\n{_EXAMPLES}",
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="store_true", help="show the common options")
    parser.add_argument("--help-all", action="help", help="show all of them")
    parser.add_argument("--version", action="version", version=f"launch {__version__}")
    parser.add_argument("--dry-run", action="store_true", help="list the planned workers, and start none")
    parser.add_argument("--json", action="store_true", help="with --dry-run: as JSON")
    parser.add_argument("--detach", action="store_true", help="return once the workers run, and print the id")
    add_defaults_option(parser)
    shared.add_job_options(parser)
    shared.add_supervision_options(parser)
    return parser


def recordable(ours: list[str], script: list[str]) -> dict[str, list[str]]:
    """What `launch retry` needs of the command line. Of words that may hold secrets, only the names are kept."""
    kept, withheld = [], []
    for word in ours:
        name, _, value = word.partition("=")
        if name == "--env" and "=" in value:
            withheld.append(f"--env {value.partition('=')[0]}")
        elif name == "--setup" or (name == "--hosts" and "setup" in value):
            withheld.append(name)
        elif name not in ("--each", "--run-dir", "--detach", "--on-event"):
            kept.append(word)
    return {"options": kept, "withheld": withheld, "script": script, "folder": [current_folder()]}


async def _launch(
    options: Options, defaults: Defaults, resources: str | None, release: Release | None = None
) -> int:
    context = open_context(options, Console())
    if release and not context.recorder.is_listed:
        raise Refused(
            "the run's folder cannot be written, so no command could find a detached run\n"
            "  Set XDG_STATE_HOME to a folder that can."
        )

    def read_hosts() -> list[Host]:
        hosts = load_hosts(resources, options.access)
        defaults.remember_use(hosts)
        for warning in unused_count_warnings(hosts, options.rules):
            context.announcer.say(warning, "warning")
        return hosts

    return await supervise(Job(context, read_hosts), release)


def _dry_run(options: Options, defaults: Defaults, resources: str | None, as_json: bool) -> int:
    hosts, _ = defaults.guard_hosts(load_hosts(resources, options.access))
    early_warnings = unused_count_warnings(hosts, options.rules)
    for warning in early_warnings:
        terminal.say(warning, "warning")
    # A launch would send the withheld variables too.
    withheld = make_parser().parse_args(defaults.withheld)
    travel = sorted(
        {*forwarded(os.environ), *options.env, *shared.read_variables(withheld.env_file, withheld.env)}
    )
    if options.sync:
        terminal.say(select_files(options).describe())
    plan = asyncio.run(dry_run(options, hosts, terminal.say))
    for warning in plan.warnings:
        terminal.say(warning, "warning")
    plan = dataclasses.replace(plan, warnings=(*early_warnings, *plan.warnings))
    if options.config:
        terminal.say(f"with the defaults of {options.config}")
    if as_json:
        terminal.show_json(plan.to_json() | {"variables": travel})
    else:
        spares = [f"spare: {host.label}" for host in hosts if host.spare]
        terminal.show("\n".join([listing(plan), *spares]))
        if travel and not all(map(options.access.is_local, plan.hosts)):
            sys.stdout.flush()
            terminal.say(f"these variables travel to the hosts: {', '.join(travel)}")
    return 0
