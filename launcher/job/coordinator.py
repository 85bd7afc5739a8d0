"""Takes a job through its phases, and keeps its record."""

import asyncio
import dataclasses
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from launcher import wording
from launcher.errors import LaunchError, Unreachable
from launcher.job import preflight
from launcher.job.attempt import Attempt
from launcher.job.fleet import Fleet
from launcher.job.hosts import describe_run
from launcher.job.options import Options
from launcher.job.orders import Orders
from launcher.job.recovery import restore_hosts
from launcher.output.console import STDERR, STDOUT, Console
from launcher.output.relay import Relay
from launcher.planning.assign import check_size
from launcher.planning.environment import job_variables
from launcher.planning.hosts import Host
from launcher.planning.model import Plan
from launcher.planning.network import describe_routes
from launcher.planning.text import summarise
from launcher.record.recorder import Recorder
from launcher.watch import restarts
from launcher.watch.events import Began
from launcher.watch.ledger import Ledger
from launcher.watch.outcome import Verdict
from launcher.watch.report import RUNNING, build_report
from launcher.watch.tasks import task_table
from launcher.watch.verdict import judge

_OUTPUT_PATIENCE = 30.0


class Job:
    """Made and used inside a running event loop."""

    def __init__(self, options: Options, load_hosts: Callable[[], list[Host]], console: Console) -> None:
        self.run_id = os.urandom(5).hex()
        self.attempt: Attempt | None = None
        self.results: dict[int, bytearray] = {}
        self._options = options
        self._load_hosts = load_hosts
        self._console = console
        self._fleet = Fleet(self.run_id, options, console.say)
        self._ledgers: list[Ledger] = []
        self._phases: asyncio.Task[Verdict] | None = None
        self._signum: int | None = None
        self._started = time.time()
        loop = asyncio.get_running_loop()

        def warn(text: str) -> None:
            loop.call_soon_threadsafe(console.say, text, "warning")

        self._recorder = Recorder(self.run_id, options.run_dir, options.listed, warn)

    async def run(self) -> dict[str, Any]:
        """Returns the report."""
        self._describe([])
        self._recorder.document("report.json", build_report(self.run_id, RUNNING))
        self._phases = asyncio.create_task(self._run_phases())
        clock = asyncio.create_task(self._keep_clock_running())
        try:
            verdict = await self._phases
        except asyncio.CancelledError:
            signum = self._signum or signal.SIGINT
            verdict = Verdict(
                "stopped", 128 + signum, f"stopped by {wording.signal_name(signum)} with no worker running"
            )
        except LaunchError as error:
            verdict = Verdict(
                "host-lost" if isinstance(error, Unreachable) else "refused", error.exit_code, str(error)
            )
        finally:
            await self._fleet.close()
            clock.cancel()
        report = build_report(self.run_id, verdict, self._ledgers)
        await self._conclude(report)
        return report

    def interrupt(self, signum: int) -> None:
        """Only a repeated Ctrl-C hurries: schedulers and `timeout` send SIGTERM twice without meaning to."""
        hurry = self._signum is not None and signum in (signal.SIGINT, signal.SIGQUIT)
        self._signum = self._signum or signum
        self._console.skip_ahead()
        if self.attempt:
            self.attempt.interrupt(signum, hurry)
        elif self._phases:
            self._phases.cancel()

    def forward(self, signum: int) -> None:
        if self.attempt:
            self.attempt.forward(signum)
        else:
            self._console.say(f"{wording.signal_name(signum)} came while no worker was running", "warning")

    async def _keep_clock_running(self) -> None:
        while True:
            self._fleet.clock.now()
            await asyncio.sleep(0.5)

    async def _run_phases(self) -> Verdict:
        listed = self._load_hosts()
        hosts = [host for host in listed if not host.spare]
        check_size(hosts, self._options.rules)
        self._describe(hosts)
        await self._fleet.connect(hosts)
        return await self._run_attempts(*await self._prepare(), [host for host in listed if host.spare])

    async def _prepare(self) -> tuple[Plan, preflight.Network]:
        preflight.warn_about_hosts(self._fleet)
        if self._options.command and self._options.command.call:
            preflight.deliver_function(self._options.command.call, self._fleet.links)
        plan = await preflight.plan_and_claim(self._fleet)
        self._recorder.document("plan.json", plan.to_json())
        for warning in plan.warnings:
            self._console.say(warning, "warning")
        network = await preflight.find_network(self._fleet)
        self._console.say(f"run {self.run_id}: {summarise(plan)}")
        if len(plan.hosts) > 1:
            self._console.say(describe_routes(plan.hosts, network.routes))
        return plan, network

    async def _run_attempts(self, plan: Plan, network: preflight.Network, spares: list[Host]) -> Verdict:
        history: list[restarts.Ended] = []
        used = list(plan.hosts)
        attempt = await self._run_attempt(plan, network)
        while True:
            verdict = judge(attempt.ledger)
            history.append(restarts.Ended.of(attempt.ledger, verdict))
            if self._signum or not restarts.may_restart(history, self._options.max_restarts):
                return verdict
            if objection := restarts.objection(history):
                return _not_restarted(verdict, objection)
            pause = restarts.pause(history)
            self._console.say(verdict.summary, "warning")
            when = f" in {wording.duration(pause)}" if pause else ""
            self._console.say(f"restart {len(history)} of {self._options.max_restarts}{when}")
            await asyncio.sleep(pause)
            try:
                if await restore_hosts(self._fleet, attempt, spares):
                    used += [link.host for link in self._fleet.links if link.host not in used]
                    self._describe(used)
                    plan, network = await self._prepare()
                attempt = await self._run_attempt(plan, network)
            except LaunchError as error:
                return _not_restarted(verdict, str(error))

    async def _run_attempt(self, plan: Plan, network: preflight.Network) -> Attempt:
        options, number = self._options, len(self._ledgers)
        meeting = await preflight.reserve_ports(self._fleet, plan, network)
        queue = options.tasks or [()] * plan.world_size * options.rules.independent
        relay = Relay(
            self._console, self._log, len(queue) or plan.world_size, options.tag, options.show_ranks
        )
        shared = job_variables(plan, meeting, self.run_id, number, options.max_restarts)
        orders = Orders(
            plan, options, network.routes, shared, self._terminal_size(relay), is_restart=number > 0
        )
        for worker in plan.workers if number else ():
            self._recorder.log(worker.rank, f"[launch: restart {number}, on {worker.host}]\n".encode())
        began = Began(
            number, options.stall_warning, options.stall_timeout, list(map(list, queue)), plan.to_json()
        )
        attempt = self.attempt = Attempt(began, self._fleet, plan, relay, self._recorder)
        self._ledgers.append(attempt.ledger)
        try:
            await attempt.run(orders)
        finally:
            self.attempt = None
        self.results = attempt.results
        return attempt

    def _log(self, source: int, data: bytes) -> None:
        """`source` is a rank, or the number of a task, which has a log of its own besides its rank's."""
        tasks = self._ledgers[-1].tasks
        self._recorder.log(tasks[source][0] if tasks else source, data)
        if self._options.tasks:
            self._recorder.log_task(source, data)

    def _terminal_size(self, relay: Relay) -> dict[str, str]:
        """Workers write to pipes, so progress bars learn their width from these."""
        if not self._console.has_live_line:
            return {}
        return {"COLUMNS": str(self._console.width() - len(relay.tag(0))), "LINES": "24"}

    def _describe(self, hosts: list[Host]) -> None:
        self._recorder.document("run.json", describe_run(self.run_id, self._started, self._options, hosts))

    async def _conclude(self, report: dict[str, Any]) -> None:
        def patience() -> float:
            return 1.0 if self._signum else _OUTPUT_PATIENCE

        self._recorder.document("report.json", report)
        await self._recorder.drain(patience)
        self._recorder.close()
        await asyncio.sleep(0)  # lets a warning about the record through
        if not await self._console.drain(STDOUT, patience):
            self._console.say(
                "stdout is not being read; the rest of the output is in the run's logs", "warning"
            )
        if report["tasks"]:
            self._console.write(STDERR, wording.printable(task_table(report["tasks"])).encode() + b"\n")
        for note in report["notes"]:
            self._console.say(note, "warning")
        failed = report["outcome"] not in ("succeeded", "stopped")
        logs = f"\n  logs: {self._recorder.folder.file('logs')}" if failed and self._ledgers else ""
        self._console.say(report["summary"] + logs, "error" if failed else "")
        await self._console.drain(STDERR, patience)


def _not_restarted(verdict: Verdict, why: str) -> Verdict:
    return dataclasses.replace(verdict, summary=f"{verdict.summary}\n  not restarted: {why}")
