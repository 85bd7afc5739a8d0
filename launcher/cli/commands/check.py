"""`launch check`."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

from launcher import wording
from launcher.cli import options as shared
from launcher.cli import terminal
from launcher.cli.commands.run import make_parser
from launcher.cli.defaults import add_defaults_option, read_defaults
from launcher.cli.parser import Parser
from launcher.client.check import Checkup, check_hosts
from launcher.hosts.dialing import load_hosts
from launcher.options.row import Group
from launcher.planning.dialects import unused_count_warnings
from launcher.planning.fitness import HostFacts, Problem, ProblemKind
from launcher.planning.speed import in_flops
from launcher.transport.here import default_python, unused_venv

_DESCRIPTION = """\
Check every host as a launch would use it, and time a real all-reduce.
SCRIPT is compared between hosts, and not run."""


def main(words: list[str]) -> int:
    parser = Parser("launch check", _DESCRIPTION, usage="launch check [OPTIONS] [SCRIPT]")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--speed", action="store_true", help="also time each device, and each pair of hosts")
    add_defaults_option(parser)
    parser.add_groups([Group.HOSTS, Group.WORKERS, Group.SYNC, Group.NETWORK])
    ours, script = parser.split(words)
    defaults = read_defaults(parser, ours, make_parser()).guarded()
    parsed = parser.parse_args([*defaults.words, *ours])
    # Any of the GPUs may be the free ones next time, so all are checked.
    options = dataclasses.replace(shared.read_options(parsed, script), gpus=None, gpu_memory=None)
    hosts, left_out = defaults.guard_hosts(load_hosts(parsed.resources, options.access))
    for warning in unused_count_warnings(hosts, options.rules):
        terminal.say(warning, "warning")
    checkup = check_hosts(options, hosts, terminal.say, parsed.speed)
    if not options.setup:
        _mention_unused_venv(checkup, options.python or default_python())
    if parsed.json:
        if left_out:
            checkup.problems.append(Problem("warning", [], *defaults.warning_about(left_out)))
        problems = [problem.to_json() for problem in checkup.problems]
        ok = checkup.exit_code == 0
        terminal.show_json(
            {
                "ok": ok,
                "hosts": checkup.hosts,
                "problems": problems,
                "all_reduce": checkup.all_reduce,
                "speed": checkup.speed,
            }
        )
    else:
        _show(checkup, left_out)
    return checkup.exit_code


def _mention_unused_venv(checkup: Checkup, python: str) -> None:
    """If torch is missing and this folder has a virtual environment, makes that the remedy."""
    hint = unused_venv(os.path.abspath(python))
    if not hint:
        return
    for index, each in enumerate(checkup.problems):
        if each.kind is ProblemKind.NO_TORCH:
            checkup.problems[index] = dataclasses.replace(each, remedy=hint)


def _show(checkup: Checkup, left_out: list[str]) -> None:
    headings = ["host", "Python", "torch", "Horovod", "NCCL", "shm free", "network", "GPUs"]
    terminal.show_table(headings, map(_row, checkup.hosts), wrap=True)
    if measured := checkup.all_reduce:
        who = f"{wording.count(measured['workers'], 'worker')} with {measured['backend']}"
        speed = f"{wording.duration(measured['seconds'])}, {wording.size(measured['bytes_per_second'])}/s"
        terminal.show(f"\nall-reduce of {wording.size(measured['bytes'])} over {who}: {speed}")
    if checkup.speed:
        terminal.show("")
        terminal.show_table(["host", "matrix product", "links to other hosts"], _speed_rows(checkup.speed))
    for problem in sorted(checkup.problems, key=lambda problem: problem.level):
        text = "\n  ".join([*problem.problem.splitlines(), problem.remedy]).rstrip()
        if problem.hosts:
            text = f"{wording.some(problem.hosts)}: {text}"
        terminal.show(f"\n{problem.level}: {text}")
    if checkup.exit_code:
        verdict = "a launch would fail"
    else:
        verdict = "ready to launch"
    if left_out:
        verdict += f", but that was checked without {', '.join(left_out)}"
    terminal.show(f"\n{verdict}")


def _speed_rows(measured: dict[str, Any]) -> list[list[object]]:
    def spread(rates: list[float], word: Callable[[float], str]) -> str | None:
        if not rates:
            return None
        lowest = word(min(rates))
        highest = word(max(rates))
        if lowest == highest:
            return lowest
        return f"{lowest} to {highest}"

    flops: dict[str, list[float]] = {}
    links: dict[str, list[float]] = {}
    for device in measured["devices"]:
        flops.setdefault(device["host"], []).append(device["flops"])
    for link in measured["links"]:
        for host in link["hosts"]:
            links.setdefault(host, []).append(link["bytes_per_second"])
    return [
        [host, spread(own, in_flops), spread(links.get(host, []), lambda rate: f"{wording.size(rate)}/s")]
        for host, own in flops.items()
    ]


def _row(host: HostFacts) -> list[object]:
    if not host["reachable"]:
        return [host["host"], "failed", *[None] * 6]
    return [
        host["host"],
        host["python"],
        host.get("torch") or "missing",
        host.get("horovod"),
        host.get("nccl"),
        host["shm"] and wording.size(host["shm"]["free"]),
        host["interface"],
        _gpus(host),
    ]


def _gpus(host: HostFacts) -> str:
    """The host's models, the free memory of each GPU, and how many are lost."""
    gpus = host["gpus"]
    parts = [f"{count} x {name}" for name, count in Counter(gpu["name"] for gpu in gpus).items()]
    free = []
    for gpu in gpus:
        if gpu["total"] is None:
            free.append("unknown")
        else:
            free.append(f"{(gpu['total'] - gpu['used']) / 2**30:.0f}")
    if set(free) == {"unknown"}:
        parts.append("memory unknown")
    elif free:
        parts.append(f"{'/'.join(free)} GiB free")
    if host["lost_gpus"]:
        parts.append(f"{len(host['lost_gpus'])} lost")
    return ", ".join(parts) or "none"
