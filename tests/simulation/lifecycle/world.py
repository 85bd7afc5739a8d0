"""One seed's run, and the promises that must hold in it."""

import random
from unittest import mock

from launcher.hosts.pyspy import SpySender
from launcher.options.record import Command, Options
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.supervisor.phases import RunPhase

from . import faults
from .launchers import Launcher
from .loops import Loop, VirtualTime
from .machines import Machine, Worker
from .network import Network

LAUNCHER_TIMEOUT = 150.0
LONGEST_RUN = 1000.0
AFTER_A_TAKEOVER = ("variables were kept only by its agents", "was never reached")


class World:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        random.seed(seed)
        self.time = VirtualTime()
        self.kernel = Loop(self.time)
        self.network = Network(self.kernel, rng)
        size, spares = rng.choice([1, 2, 2, 2, 3, 3, 6]), rng.choice([0, 0, 1, 2])
        self.machines = {each.name: each for each in (Machine(self, n) for n in range(size + spares))}
        self.by_address = {each.address: each for each in self.machines.values()}
        self.hosts = [Host(name, slots=rng.choice([1, 1, 2])) for name in list(self.machines)[:size]]
        self.hosts += [
            Host(name, spare=True, slots=rng.choice([None, 2, 3])) for name in list(self.machines)[size:]
        ]
        tasks = tuple((str(n),) for n in range(rng.randint(1, 8))) if rng.random() < 0.15 else None
        self.options = Options(
            Command("script", "train.py"),
            PlanOptions(cpu=True, independent=bool(tasks)),
            tasks=tasks,
            peer_timeout=faults.PEER_TIMEOUT,
            launcher_timeout=LAUNCHER_TIMEOUT,
            grace=2.0,
            survive=rng.random() < 0.5,
            max_restarts=0 if tasks else rng.choice([0, 1, 3, 3]),
        )
        self.world_size = sum(host.slots for host in self.hosts[:size])
        if self.options.max_restarts and seed % 3 == 0:
            least = 1 + seed // 3 % self.world_size
            self.options = self.options._replace(min_workers=least)
        if tasks:
            self.options = self.options._replace(retries=seed % 3)
        self.workers, self.launchers, self.delivered, self.lines, self.faults = [], [], set(), [], []
        self.is_harmed = self.has_lost_records = self.has_lost_a_host = False
        self.calm_at = 0.0

    def trace(self, text):
        self.lines.append(f"{self.time.now - 1000:7.2f} {text}")

    def require(self, condition, promise):
        if not condition:
            self.time.errors.append({"message": f"broken promise: {promise}"})

    # For the faults.

    @property
    def launcher(self):
        """The one that commands the run, or last did."""
        return max(self.launchers, key=lambda each: each.pool.credentials.epoch if each.pool else -1)

    def machine(self):
        return self.rng.choice(list(self.machines.values()))

    def outage(self):
        return self.rng.choice([self.rng.uniform(0, 5), self.rng.uniform(4, 15)])

    def freeze(self, victims, seconds):
        def change(by):
            for victim in victims:
                victim.frozen += by

        change(1)
        self.kernel.call_later(seconds, change, -1)

    # For the hosts and launchers.

    def new_worker(self, host, spec):
        worker = Worker(host, spec, self.rng.choice([2, 5, 8, 14]))
        # Nothing can end a worker that has lost its agent, its keeper and its network. The manual says so.
        running = [each.rank for each in self.workers if each.code is None and not each.is_beyond_reach]
        self.require(worker.rank not in running, f"no rank runs twice (rank {worker.rank})")
        earlier = [
            each for each in self.workers if each.rank == worker.rank and each.attempt == worker.attempt
        ]
        self.require(worker.task is not None or not earlier, "no attempt starts a rank twice")
        tries = [each for each in self.workers if worker.task is not None and each.task == worker.task]
        self.require(all(each.code is not None for each in tries), "no task runs twice at once")
        self.require(len(tries) <= self.options.retries, "no task runs more often than --retries allows")
        least = self.options.min_workers or self.world_size
        self.require(least <= (worker.world_size or least) <= self.world_size, "the job keeps its size")
        older = [each for each in self.workers if each.attempt < worker.attempt and each.code is None]
        self.require(all(each.is_beyond_reach for each in older), "no attempt runs beside the one before")
        self.workers.append(worker)
        self.trace(f"{host.machine.name}: starts rank {worker.rank} of attempt {worker.attempt}")
        return worker

    def is_group_whole(self, worker):
        group = [each for each in self.workers if each.attempt == worker.attempt]
        return len(group) == worker.world_size and not any(each.code for each in group)

    def note_kill(self, worker, by):
        self.trace(f"{worker.host.machine.name}: rank {worker.rank} is ended by {by}")
        self.require(self.is_harmed or self._could_not_start(worker), "no healthy job is ended")

    def _could_not_start(self, worker):
        """An agent without workers leaves an absent launcher. If that is as they start, the attempt fails."""
        hosts = [host for machine in self.machines.values() for host in machine.agents.values()]
        started = {each.rank for each in self.workers if each.attempt == worker.attempt}
        has_left = any(host.agent.reason == "launcher-silent" for host in hosts)
        return has_left and (worker.task is not None or len(started) < worker.world_size)

    def note_line(self, launcher, number, line):
        worker, expected = self.workers[number], launcher.next_lines.get(number)
        self.require(expected in (None, line), "no output is lost or repeated")
        self.require(line == 0 or (number, line - 1) in self.delivered, "a takeover loses no output")
        files = worker.host.machine.files.get(worker.host.request.agent)
        frames = (
            [frame for frame in files[0] if frame.payload and 0 < frame.sequence <= files[1]] if files else []
        )
        confirmed = max([worker.host.uplink.channel.output_confirmed, *(frame.at for frame in frames)])
        is_repeated = (number, line) in self.delivered and worker.printed_at[line] < confirmed
        self.require(not is_repeated or launcher is not self.launcher, "no acknowledged output is repeated")
        launcher.next_lines[number] = line + 1
        self.delivered.add((number, line))

    def note_report(self, launcher):
        report = launcher.report
        self.trace(f"{launcher.name}: {report['outcome']}, clean={report['clean']}: {report['summary']}")
        if report["clean"] and report["ranks"]:
            self.require(all(each.code is not None for each in self.workers), "clean is true")
        if report["outcome"] == "succeeded":
            last = [each for each in self.workers if each.attempt == report["restarts"]]
            expected = len(self.options.tasks or ()) or len(report["ranks"])
            last = {each.task: each for each in last}.values() if self.options.tasks else last
            self.require([each.code for each in last] == [0] * expected, "success is true")
        if report["outcome"] in ("failed", "host-lost") and report["ranks"]:
            self._check_budget(report)

    def _check_budget(self, report):
        why_not = report["summary"].partition("not restarted: ")[2]
        has_reason = any(words in why_not for words in AFTER_A_TAKEOVER) or (self.has_lost_a_host and why_not)
        self.require(
            report["restarts"] == self.options.max_restarts or has_reason, "the restart budget is used"
        )

    # The run.

    def run(self):
        rng = self.rng
        kinds = faults.HARMLESS + (faults.HARMFUL * 2 if rng.random() < 0.6 else (faults.launcher_killed,))
        pending = [
            (rng.choice(kinds), rng.choice([*RunPhase, None, None, None])) for _ in range(rng.randint(1, 9))
        ]
        if faults.power_cut in kinds:  # so that the phases between attempts are reached
            self.kernel.call_later(rng.uniform(1, 6), self._strike, rng.choice(faults.HARMFUL[1:]))
            if rng.random() < 0.5:  # a second failure brings a back-off
                self.kernel.call_later(rng.uniform(3, 12), self._strike, faults.worker_crashes)
        for fault, phase in pending:
            if phase in (None, RunPhase.NEW, RunPhase.OVER):
                self.kernel.call_later(rng.uniform(0, 18), self._strike, fault)
        Launcher(self, attaches=False)
        waiting = [each for each in pending if each[1] not in (None, RunPhase.NEW, RunPhase.OVER)]

        def is_done():
            phase = waiting and self.launcher.supervisor and self.launcher.supervisor.phase
            for each in [each for each in waiting if each[1] is phase]:
                waiting.remove(each)
                self.kernel.call_later(rng.choice([0, 0.003, rng.uniform(0, 1)]), self._strike, each[0])
            return self.is_over

        self.is_over, self._attaches_left = False, 4
        self.kernel.call_later(5, self._look_in)
        self.time.run(self.time.now + LONGEST_RUN, is_done)
        if not self.time.errors:
            self._check_the_end()

    def _strike(self, fault):
        self.trace(f"FAULT {fault.__name__}")
        self.faults.append((fault.__name__, self.launcher.supervisor and self.launcher.supervisor.phase.name))
        fault(self)

    def _look_in(self):
        """The user, who attaches to a run that has lost its launcher."""
        self.kernel.call_later(self.rng.uniform(3, 9), self._look_in)
        if any(each.is_alive for each in self.launchers):
            return
        machines = self.machines.values()
        has_verdict = any(each.report and each.report["outcome"] != "taken-over" for each in self.launchers)
        if (
            not has_verdict
            and self._attaches_left
            and any(each.live_agents or each.files for each in machines)
        ):
            self._attaches_left -= 1
            Launcher(self, attaches=True)
        else:
            self.is_over = not any(each.live_agents for each in machines)

    def _check_the_end(self):
        self.require(self.is_over, "every run ends, and every agent with it")
        reports = [
            each.report for each in self.launchers if each.report and each.report["outcome"] != "taken-over"
        ]
        self.outcome = reports[-1]["outcome"] if reports else "none"
        is_complete = self.workers and all(each.code == 0 for each in self.workers)
        if reports and is_complete and not (self.is_harmed or self.has_lost_records) and self._attaches_left:
            expected = len(self.options.tasks or ()) or self.world_size
            if len(self.workers) == expected:
                self.require(any(each["outcome"] == "succeeded" for each in reports), "a success is reported")
                self.require(
                    len(self.delivered) == sum(each.lines for each in self.workers), "all output arrives"
                )


def simulate(seed):
    """Runs one seed. Returns the world; raises AssertionError, with all that happened, if a promise was broken."""

    async def no_spy(self):
        pass

    world, before = World(seed), random.getstate()
    try:
        with mock.patch.object(SpySender, "prepare", no_spy):
            world.run()
        errors, lines = list(world.time.errors), list(world.lines)
    finally:
        world.time.close()
        random.setstate(before)
    if errors:
        options, first = world.options, errors[0]
        setting = (
            f"survive={options.survive} restarts={options.max_restarts} tasks={len(options.tasks or ())}"
        )
        setting += f" min_workers={options.min_workers}"
        hosts = " ".join(f"{each.name}{'*' * each.spare}/{each.slots}" for each in world.hosts)
        problem = first.get("message") or repr(first["exception"])
        story = "\n".join([f"seed {seed}: {problem}", f"{hosts} {setting}", *lines])
        raise AssertionError(story) from first.get("exception")
    return world
