"""Everything that a launch would do, short of running the user's script, with every problem kept."""

import asyncio
import json
import re
import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

from launcher import protocol as p
from launcher.client.embedded import on_own_thread, run_embedded
from launcher.errors import EXIT_REFUSED, EXIT_UNREACHABLE, LaunchError
from launcher.hosts.env import RunEnv, Say
from launcher.hosts.link import Link
from launcher.hosts.pool import HostPool
from launcher.hosts.syncing import SyncSender, prepare_sync
from launcher.options.record import Command, Options
from launcher.output.console import STDOUT
from launcher.planning import busy, speed
from launcher.planning.assign import check_size
from launcher.planning.fitness import HostFacts, Problem, find_problems
from launcher.planning.hosts import Host
from launcher.planning.model import Plan
from launcher.supervisor.prepare import preflight
from launcher.transport.stream import HostError


@dataclass
class Checkup:
    """All that `launch check` has found and measured."""

    hosts: list[HostFacts] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    all_reduce: dict[str, Any] | None = None
    speed: dict[str, Any] | None = None
    unreachable: bool = False

    @property
    def exit_code(self) -> int:
        failed = any(problem.level == "error" for problem in self.problems)
        if self.unreachable:
            return EXIT_UNREACHABLE
        if failed:
            return EXIT_REFUSED
        return 0

    def fail(self, error: LaunchError) -> None:
        self.problems.append(Problem("error", [], error.problem, "\n  ".join(error.remedies)))
        self.unreachable |= error.exit_code == EXIT_UNREACHABLE


def _problem(level: str, message: str) -> Problem:
    """Splits a message whose last line, if it is indented, is the remedy."""
    problem, _, remedy = message.rpartition("\n  ")
    return Problem(level, [], problem or remedy, remedy if problem else "")


def check_hosts(options: Options, hosts: list[Host], say: Say, with_speed: bool = False) -> Checkup:
    """Spares are looked at too, but take no part in the plan."""
    check_size(hosts, options.rules)
    checkup = Checkup()
    plan = on_own_thread(_examine(options, sorted(hosts, key=lambda host: host.spare), checkup, say))
    if plan and not checkup.exit_code:
        _all_reduce(options, plan, checkup)
    if plan and with_speed and not checkup.exit_code:
        say("timing each device and each link", "")
        _test_speed(options, plan, checkup)
    return checkup


async def _examine(options: Options, hosts: list[Host], checkup: Checkup, say: Say) -> Plan | None:
    env = RunEnv.for_a_look("check", options, say)
    pool = HostPool(env)
    everyone = [pool.new_link(index, host, len(hosts) > 1) for index, host in enumerate(hosts)]
    sync_sender = None
    try:
        sync_sender = await prepare_sync(env, hosts)
        checkup.hosts = await asyncio.gather(
            *(_survey(pool, link, sync_sender, checkup) for link in everyone)
        )
        reached = [facts for facts in checkup.hosts if facts["reachable"]]
        plan = None
        pool.arrange([link for link in everyone if not link.host.spare])
        if all(checkup.hosts[link.index]["reachable"] for link in pool.links):
            plan = await _plan_and_test_network(env, pool, checkup)
        checkup.problems += find_problems(reached, uses_gpus=bool(plan and plan.uses_gpus))
        return plan
    finally:
        await pool.close()
        if sync_sender:
            sync_sender.close()


async def _survey(pool: HostPool, link: Link, sync_sender: SyncSender | None, checkup: Checkup) -> HostFacts:
    name = link.host.label
    level = "warning" if link.host.spare else "error"
    try:
        await pool.open_link(link, sync_sender)
        surveyed = await link.ask(p.Survey(), p.Surveyed)
        inventory = await link.ask(p.TakeInventory(), p.Inventory)
    except HostError as error:
        checkup.problems.append(Problem(level, [name], error.problem, error.remedy))
        checkup.unreachable |= not (error.reached or link.host.spare)
        return {"host": name, "reachable": False}
    hello = link.hello
    checkup.problems += [Problem(level, [name], *each) for each in hello.problems]
    runs = sorted({each["run"] or "" for each in hello.leftovers})
    about = {
        "host": name,
        "reachable": True,
        "transport": link.dialer.transport.name,
        "interpreter": hello.python,
    }
    state = {"python": hello.version, "gpus": inventory.gpus, "leftovers": hello.leftovers, "interface": None}
    commands = {run: preflight.command_for("cleanup", run, link) for run in runs}
    return about | state | surveyed.facts | {"lost_gpus": inventory.lost, "cleanup_commands": commands}


async def _plan_and_test_network(env: RunEnv, pool: HostPool, checkup: Checkup) -> Plan | None:
    plan = None
    try:
        inventories = await preflight.take_inventories(env, pool)
        plan = preflight.plan_for(env, pool, inventories)
        checkup.problems += [_problem("warning", warning) for warning in plan.warnings]
        level = "warning" if env.options.allow_busy_gpus else "error"
        for held in busy.claimed_gpus(plan, [inventory.claims for inventory in inventories]):
            checkup.problems.append(
                Problem(level, [], held, "Pick other GPUs, or launch with --wait-for-gpus.")
            )
    except LaunchError as error:
        checkup.fail(error)
    try:
        network = await preflight.find_network(env, pool, plan)
        checkup.problems += [_problem("warning", warning) for warning in network.warnings]
        for facts, route in zip(checkup.hosts, network.routes, strict=False):
            facts["interface"] = route.interface
            facts["address"] = route.address
    except LaunchError as error:
        checkup.fail(error)
    return plan


def _all_reduce(options: Options, plan: Plan, checkup: Checkup) -> None:
    if measured := _measure("the all-reduce", ["allreduce.py", _backend(plan)], options, plan, checkup):
        rate = measured["bytes"] / measured["seconds"]
        checkup.all_reduce = measured | {"workers": plan.world_size, "bytes_per_second": rate}


def _test_speed(options: Options, plan: Plan, checkup: Checkup) -> None:
    leaders = [str(workers[0].rank) for workers in plan.by_host]
    if not (
        measured := _measure(
            "the speed test", ["speedtest.py", _backend(plan), *leaders], options, plan, checkup
        )
    ):
        return
    labels = [host.label for host in plan.hosts]
    links = {(a, b): rate for a, b, rate in measured["links"]}
    gpus = [gpu for host in checkup.hosts for gpu in host.get("gpus", ())]
    troubles = {gpu["uuid"]: [each["text"] for each in gpu["troubles"]] for gpu in gpus}
    checkup.problems += [
        *speed.slow_devices(plan, measured["flops"], troubles),
        *speed.slow_links(plan, links),
    ]
    checkup.speed = {
        "devices": [
            {"rank": worker.rank, "host": labels[worker.host_index], "gpu": worker.gpu, "flops": rate}
            for worker, rate in zip(plan.workers, measured["flops"], strict=True)
        ],
        "links": [
            {"hosts": [labels[a], labels[b]], "bytes_per_second": rate} for (a, b), rate in links.items()
        ],
    }


def _backend(plan: Plan) -> str:
    if plan.uses_gpus and not plan.workers[0].alone:
        return "nccl"
    return "gloo"


def _measure(
    what: str, words: list[str], options: Options, plan: Plan, checkup: Checkup
) -> dict[str, Any] | None:
    """Runs a worker of our own on the plan's devices, and returns what it prints."""
    printed = bytearray()
    with tempfile.TemporaryDirectory() as folder:
        command = Command("builtin", words[0], tuple(words[1:]))
        options = replace(
            options, command=command, independent=False, tasks=None, local_rank_arg=False, wait_for_gpus=False
        )
        options = replace(options, run_dir=folder, listed=False, stall_timeout=60, grace=2)
        report, _ = run_embedded(
            options, lambda: list(plan.hosts), lambda fd, data: printed.extend(data * (fd == STDOUT))
        )
    result = re.search(rb'\{"backend".*\}', printed)
    if report["outcome"] == "succeeded" and result:
        return dict(json.loads(result[0]))
    remedy = "With NCCL, --env NCCL_DEBUG=INFO shows details; --interface chooses another network."
    checkup.problems.append(Problem("error", [], f"{what} failed: {report['summary']}", remedy))
    return None
