"""`launch gpus`."""

import argparse
import asyncio
import contextlib
import functools
import math
import shutil
import sys
import time

from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.commands.run import make_parser
from launcher.cli.defaults import add_defaults_option, read_defaults
from launcher.cli.parser import Parser, add_access_options
from launcher.client.gpu_survey import survey_gpus
from launcher.hosts.dialing import load_hosts
from launcher.options.record import Options
from launcher.output.console import STDOUT, terminal_width
from launcher.planning.hosts import Host
from launcher.record.runs import all_runs
from launcher.render.gpus import GpuTable, host_document, unreached_document
from launcher.transport.stream import HostError

_PRINT_INTERVAL = 1.5


def main(words: list[str]) -> int:
    parser = Parser(
        "launch gpus", "Show every host's GPUs, and who holds them.", usage="launch gpus [OPTIONS]"
    )
    parser.add_argument("--watch", action="store_true", help="keep showing them, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each time")
    add_defaults_option(parser)
    add_access_options(parser, "the hosts (default: Slurm's, or this machine)")
    ours, rest = parser.split(words)
    defaults = read_defaults(parser, ours, make_parser()).guarded()
    parsed = parser.parse_args([*defaults.words, *ours, *rest])
    options = shared.read_options(parsed, [])
    hosts, _ = defaults.guard_hosts(load_hosts(parsed.resources, options.access))
    asyncio.run(_show(parsed, options, hosts))
    return 0


async def _show(parsed: argparse.Namespace, options: Options, hosts: list[Host]) -> None:
    labels = [host.label for host in hosts]
    table = GpuTable(labels, terminal_width(STDOUT) or 200, terminal.has_unicode())
    documents = [unreached_document(label, "...") for label in labels]
    awaited = set(range(len(hosts)))
    printed_at = -math.inf
    if not (parsed.json or parsed.watch):
        _put([table.heading])
    async with contextlib.aclosing(survey_gpus(options, hosts, parsed.watch)) as answers:
        async for host_index, answer in answers:
            awaited.discard(host_index)
            if isinstance(answer, HostError):
                documents[host_index] = unreached_document(labels[host_index], answer.problem)
            else:
                documents[host_index] = host_document(labels[host_index], answer, _name_of)
            if not (parsed.json or parsed.watch):
                _put(table.rows(documents[host_index]))
            elif not parsed.json and sys.stdout.isatty():
                terminal.redraw(_fitted(table.whole(documents)))
            elif not awaited and time.monotonic() >= printed_at + _PRINT_INTERVAL:
                printed_at = time.monotonic()
                if parsed.json:
                    terminal.show_json({"hosts": documents}, one_line=parsed.watch)
                    sys.stdout.flush()
                else:
                    _put([*table.whole(documents), ""])


@functools.lru_cache(256)
def _name_of(run_id: str) -> str | None:
    return next((run.about.name for run in all_runs() if run.id == run_id), None)


def _fitted(lines: list[str]) -> list[str]:
    room = shutil.get_terminal_size().lines - 1
    if len(lines) <= room:
        return lines
    return [*lines[: room - 1], f"and {len(lines) - room + 1} more, which show without --watch"]


def _put(lines: list[str]) -> None:
    terminal.put("".join(f"{line}\n" for line in lines))
    sys.stdout.flush()
