"""`launch [OPTIONS] SCRIPT`, and its dry run."""

import asyncio
import dataclasses
import importlib
import shutil
import sys

from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.detach import Release, detached
from launcher.cli.main import COMMANDS
from launcher.cli.parser import Parser
from launcher.common.threads import in_thread
from launcher.errors import Refused
from launcher.output.console import Console
from launcher.planning.text import listing
from launcher.supervisor.context import NewRun, open_context
from launcher.supervisor.hosts import load_hosts
from launcher.supervisor.options import Options
from launcher.version import __version__

_EXAMPLES = """\
examples:
  launch train.py --lr 0.1                   one worker for each GPU here
  launch --resources resource_info train.py  on the hosts in that file
  launch --resources resource_info --dry-run
  launch --cpu --nproc-per-node 2 -m mypackage.train

a resource file has a line for each host:
  gpu1                 all of its GPUs
  me@gpu2:0,1          these two
  gpu3 slots=4         any four, idle ones first
"""


def main(words: list[str]) -> int:
    parser = make_parser()
    ours, script = parser.split(words)
    parsed = parser.parse_args(ours)
    options = shared.read_options(parsed, script)
    # paramiko takes a third longer to import with invoke, and needs it only to read configs without ssh.
    if shutil.which("ssh"):
        sys.modules.setdefault("invoke", None)  # type: ignore[arg-type]
    if parsed.dry_run:
        return _dry_run(options, parsed.resources, parsed.json)
    if parsed.json:
        raise Refused("--json goes with --dry-run\n  For a run's result, use `launch report --json`.")
    if options.command is None:
        raise Refused("no script was given\n  Usage: launch [OPTIONS] SCRIPT [ARGS...]. See `launch --help`.")
    if parsed.detach:
        quiet = dataclasses.replace(options, show_ranks=())
        return detached(lambda release: asyncio.run(_launch(quiet, parsed.resources, release)))
    return asyncio.run(_launch(options, parsed.resources))


def make_parser() -> Parser:
    commands = "".join(f"  {name:<10}{purpose}\n" for name, purpose in COMMANDS.items())
    parser = Parser(
        "launch",
        "Start and look after distributed PyTorch or Horovod training.",
        usage="launch [OPTIONS] SCRIPT [ARGS...]\n       launch COMMAND [--help]",
        epilog=f"commands:\n{commands}\n{_EXAMPLES}",
    )
    parser.add_argument("--version", action="version", version=f"launch {__version__}")
    parser.add_argument("--dry-run", action="store_true", help="list the planned workers, and start none")
    parser.add_argument("--json", action="store_true", help="with --dry-run: as JSON")
    parser.add_argument("--detach", action="store_true", help="return once the workers run, and print the id")
    shared.add_job_options(parser)
    shared.add_supervision_options(parser)
    return parser


async def _launch(options: Options, resources: str | None, release: Release | None = None) -> int:
    context = open_context(options, Console())
    if release and not context.recorder.is_listed:
        raise Refused(
            "the run's folder cannot be written, so no command could find a detached run\n"
            "  Set XDG_STATE_HOME to a folder that can."
        )
    new_run = NewRun(context, lambda: load_hosts(resources, options.access))
    # The rest is loaded while the agents start. Any sooner, it would hold up the logins.
    await new_run.under_way()
    await in_thread(lambda: importlib.import_module("launcher.cli.supervise"))
    from launcher.cli.supervise import supervise
    from launcher.supervisor.job import Job

    return await supervise(Job(context, new_run), release)


def _dry_run(options: Options, resources: str | None, as_json: bool) -> int:
    from launcher.supervisor import preflight

    hosts = load_hosts(resources, options.access)
    if options.sync:
        from launcher.supervisor.syncing import select_files

        terminal.say(select_files(options).describe())
    plan = asyncio.run(preflight.dry_run(options, hosts, terminal.say))
    for warning in plan.warnings:
        terminal.say(warning, "warning")
    if as_json:
        terminal.show_json(plan.to_json())
    else:
        spares = [f"spare: {host.label}" for host in hosts if host.spare]
        terminal.show("\n".join([listing(plan), *spares]))
    return 0
