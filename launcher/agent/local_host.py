"""The agent's event loop, and everything that it does on the real machine."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import time
import traceback
from collections.abc import Awaitable, Iterable

import psutil

from launcher import protocol as p
from launcher.agent import host_info, system
from launcher.agent.callers import sockets, undelivered
from launcher.agent.core import Agent
from launcher.agent.devices import mps
from launcher.agent.devices.gpus import GpuReader
from launcher.agent.devices.shortage import ShortageWatch, read_supplies
from launcher.agent.inspect import clues
from launcher.agent.inspect.pyspy import PySpy
from launcher.agent.keeper import GPU_WORKERS_STARTED, HEARTBEAT
from launcher.agent.lifecycle import AgentState
from launcher.agent.network.mesh import Mesh
from launcher.agent.network.peers import Peers
from launcher.agent.network.rendezvous import RendezvousServer
from launcher.agent.processes import procs, registry
from launcher.agent.processes.children import Children
from launcher.agent.processes.registry import Registration
from launcher.agent.processes.sweep import Sweep, is_gpu_worker
from launcher.agent.survey import survey
from launcher.agent.uplink import Uplink
from launcher.agent.workers.group import WorkerGroup
from launcher.agent.workers.observer import Observer
from launcher.agent.workers.probes import listen_on
from launcher.agent.workers.profiles import Profiles
from launcher.agent.workers.shared_files import SharedFilesWatch
from launcher.agent.workers.signals import PASSED_ON, SignalRelay, Way
from launcher.agent.workers.work import WorkMeter
from launcher.common import debuglog, runtime
from launcher.common.pipe import Pipe
from launcher.common.threads import in_thread
from launcher.common.timing import BEAT_INTERVAL, GPU_KILL_WAIT, RunningClock
from launcher.common.waiting import Wakeup

_MOST_FAULTS_REPORTED = 5
_CALLER_PATIENCE = 10.0
_FIRST_SUPPLY_CHECK, _SUPPLY_INTERVAL = 2.0, 5.0


def serve(request: p.Open, registration: Registration, keeper: int) -> None:
    """Runs the agent until it exits."""

    async def main() -> None:
        await LocalHost(request, registration, keeper).run()

    system.become_subreaper()
    registration.add_supervisor()
    registration.note_sweep(request.env.get(p.SWEEP_VARIABLE))
    asyncio.run(main())


def _pids(found: list[psutil.Process]) -> str:
    return ", ".join(str(process.pid) for process in found[:8]) + (", ..." if len(found) > 8 else "")


class LocalHost:
    def __init__(self, request: p.Open, registration: Registration, keeper: int) -> None:
        self._request = request
        self._registration = registration
        given = {name: system.as_local(value) for name, value in request.env.items()}
        self._env = {**os.environ, **given, "LAUNCH_RUN_ID": request.run_id}
        self._folder = os.getcwd()
        self._loop = asyncio.get_running_loop()
        self._clock = RunningClock()
        self._children = Children()
        folder = None
        with debuglog.suppress(OSError):
            folder = runtime.runtime_dir()
        self._uplink = Uplink(self._clock, folder)
        self._agent = Agent(request, self, self._uplink, self._clock)
        self._group = WorkerGroup(
            self._children, self._uplink, registration, self._env, self._note_exit, request.grace
        )
        self._gpus = GpuReader(self._children, request.run_id, self._env, self._warn)
        self._uses_gpus = False
        self._spared: set[int] = set()
        self._withdrawn: set[int] = set()
        self._spy = PySpy(self._children)
        self._observer = Observer(self._group, self._gpus, self._spy, request.run_id, self._uplink.send)
        self._profiles = Profiles(self._group.probes)
        self._work = WorkMeter(self._group)
        self._peers = Peers(request.agent, request.token, self._clock, self._agent.decide)
        self._rendezvous = RendezvousServer()
        self._keeper = Pipe(keeper, keeper, self._hear_keeper)
        self._signals = SignalRelay(self._group.forward) if "SLURM_JOB_ID" in os.environ else None
        self._sweep: Sweep | None = None
        self._shared: SharedFilesWatch | None = None
        self._last_exit = Wakeup()
        self._gpu_poll: asyncio.Future[None] | None = None
        self._supply_watch: asyncio.Future[None] | None = None
        self._supplies: list[tuple[str, str, int, int]] = []
        """Read, and not yet sent."""
        self._births = procs.Births()
        self._counted: dict[int, int] = {}
        self._faults = 0
        self._started = self._next_census = 0.0

    async def run(self) -> None:
        loop = self._loop
        loop.set_exception_handler(
            lambda _, context: self.report_fault(context.get("exception") or RuntimeError(context["message"]))
        )
        loop.add_signal_handler(signal.SIGTERM, self._agent.end, "terminated")
        for signum in PASSED_ON:
            loop.add_signal_handler(signum, self._note_signal, signum, Way.AGENT)
        if self._request.verbose:
            debuglog.show_with(self._send_debug_line)
        stream = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        os.dup2(0, 1)  # a stray print cannot corrupt the stream now
        self._uplink.connect(Pipe(*stream, lambda _: None))
        self._listen()
        with debuglog.suppress(OSError):
            self._take_callers(sockets.abstract_name(self._request.run_id, self._request.agent))
        if self._registration.error:
            lack = "cleanup, GPU claims and diagnosis may not work there"
            self._warn(f"cannot keep a record of this run ({self._registration.error}): {lack}")
        self._tick()
        port = await self._peers.listen() if self._request.token else 0
        self._uplink.send(await in_thread(lambda: host_info.greet(self._request, self._env, port)))
        await loop.create_future()  # until `exit`

    # What `core.Host` asks for.

    @property
    def has_running_workers(self) -> bool:
        return bool(self._group.running)

    @property
    def has_failed_worker(self) -> bool:
        return self._group.failed

    def begin(self, order: p.Begin) -> None:
        self._sweep = None
        self._group.workers.clear()
        self._observer.begin_attempt(order.status_every)
        self._supply_watch = self._supply_watch or asyncio.ensure_future(self._watch_supplies())

    def start(self, order: p.Start) -> None:
        if not self._uses_gpus and any(is_gpu_worker(worker["env"]) for worker in order.workers):
            self._uses_gpus = True
            self._keeper.write(GPU_WORKERS_STARTED)
        self._group.start(order._replace(workers=self._gpus.with_safe_masks(order.workers)))
        for trouble in self._observer.troubles.known_at_start(order.workers):
            self._uplink.send(trouble)
        for task in self._withdrawn.intersection(spec["task"] for spec in order.workers):
            self._group.end_task(task)  # an outage held its `Start` up, and `EndTask` passed that
        self._started = self._next_census = self._clock.now()

    def sweep(self, stop: p.Stop) -> Awaitable[p.Swept]:
        first = self._group.dismiss()
        self._sweep = Sweep(self._children.of_the_job, first, stop.grace, stop.finished, self._uses_gpus)
        if stop.hurry:
            self._sweep.skip_gpu_wait()
        return self._run_sweep(self._sweep, stop.finished)

    def hurry(self, stop: p.Stop) -> None:
        if self._sweep and not stop.finished:
            self._sweep.hurry(stop.grace)
        if self._sweep and stop.hurry:
            self._sweep.skip_gpu_wait()

    def serve(self, command: p.HostCommand, payload: bytes) -> Awaitable[p.Report] | None:
        if isinstance(command, p.TakeInventory):
            return self._observer.inventory()
        if isinstance(command, p.Claim):
            return in_thread(lambda: p.Claimed(self._registration.claim(command.gpus, command.force)))
        if isinstance(command, p.Reach):
            return self._peers.reach(command)
        if isinstance(command, p.Reserve):
            return self._rendezvous.reserve(command)
        if isinstance(command, p.Match):
            return in_thread(lambda: p.Matched(host_info.has_match(command.pattern)))
        if isinstance(command, p.WatchShared):
            return self._watch_shared(command)
        if isinstance(command, p.LookAtShared):
            return self._shared.answer(command) if self._shared else None
        if isinstance(command, p.Survey):
            return survey(self._children, self._request.target, self._env)
        if isinstance(command, p.Inspect):
            return self._inspect(command)
        if isinstance(command, p.SpyPiece):
            return in_thread(lambda: self._spy.take(command, payload))
        if isinstance(command, p.Input):
            return self._group.stdin.write(payload)
        if isinstance(command, p.CompareVariables):
            return asyncio.sleep(0, p.Differing(host_info.differing(command.checksums, self._env)))
        if isinstance(command, p.AskProfile):
            return self._profiles.news()
        if isinstance(command, p.ReadTrace):
            return self._profiles.read(command)
        if isinstance(command, p.Profile):
            self._profiles.request(command)
        elif isinstance(command, p.EndTask):
            self._withdrawn.add(command.task)
            self._uplink.send(p.Withdrawn(command.task))
            self._group.end_task(command.task)
        elif isinstance(command, p.Chunk):
            self._group.take_chunk(command.offset, payload)
        elif isinstance(command, p.DebuggerInput):
            self._group.debuggers.answer(command)
        elif isinstance(command, p.Forward):
            if self._signals:
                self._signals.note(command.signum, Way.LAUNCHER)
            else:
                self._group.forward(command.signum)
        elif not isinstance(command, p.Ping):
            p.unhandled(command)
        return None

    def tell_neighbours(self, mesh: Mesh) -> None:
        self._peers.beat(mesh)

    def with_statuses(self, beat: p.Beat) -> p.Beat:
        supplies, self._supplies = self._supplies, []
        return beat._replace(ranks=self._observer.news(), idle=self._work.idle(beat.stamp), supplies=supplies)

    def lease(self) -> tuple[int, str]:
        return registry.read_lease(self._request.run_id)

    def leave_undelivered(self, frames: Iterable[bytes]) -> bool:
        return undelivered.save(self._registration, frames)

    def release(self) -> None:
        self._gpus.close()
        if self._shared:
            self._shared.close()
        self._group.forks.close()
        self._group.standbys.close()
        self._registration.release_gpus()

    def report_fault(self, error: BaseException) -> None:
        """Warns the user of a fault of ours, which costs a feature and never the job."""
        self._faults += 1
        if self._faults <= _MOST_FAULTS_REPORTED:
            trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
            self._warn(f"internal error in the agent:\n{trace}")

    def exit(self) -> None:
        try:
            self.release()
            if self._agent.reason == "keeper-died" and all(map(mps.is_service, self._children.of_the_job())):
                self._registration.remove()
        finally:
            os._exit(0)  # nothing here is worth a wait, and the keeper sweeps whatever is left

    # The rest.

    def _note_exit(self) -> None:
        if self._shared:
            self._shared.note_exit()
        if not self._group.running:
            self._last_exit.wake()
        self._agent.decide()

    def _hear_keeper(self, signums: bytes) -> None:
        for signum in signums:
            self._note_signal(signum, Way.KEEPER)
        if not signums:
            self._agent.end("keeper-died")

    def _note_signal(self, signum: int, way: Way) -> None:
        if self._signals:
            self._uplink.send(p.Signalled(signum))
            self._signals.note(signum, way)

    def _listen(self) -> None:
        try:
            self._take_callers(self._registration.path(registry.AGENT_SOCKET))
            self._group.probes.listen(self._registration.path("probe"))
            self._group.debuggers.listen(self._registration.path("probe-pdb"))
        except OSError as error:
            self._registration.error = str(error)

    def _take_callers(self, address: str) -> None:
        def accept() -> None:
            with debuglog.suppress(OSError), listener.accept()[0] as connection:
                if not sockets.is_abstract(address) or sockets.is_own_user(connection):
                    self._await_request(connection.detach(), is_trusted=not sockets.is_abstract(address))

        listener: socket.socket = listen_on(address, accept)

    def _await_request(self, fd: int, is_trusted: bool) -> None:
        decoder = p.Decoder()

        def on_data(data: bytes) -> None:
            with debuglog.suppress(p.ProtocolError):
                for frame in decoder.feed(data)[:1]:  # a caller says no more until it has an answer
                    timer.cancel()
                    caller.on_data = lambda _: None
                    self._agent.welcome(caller, frame.message, is_trusted)

        caller = Pipe(fd, fd, on_data)
        timer = self._loop.call_later(_CALLER_PATIENCE, caller.close)

    async def _inspect(self, request: p.Inspect) -> p.Inspected:
        answer = await self._observer.inspect(request)
        if request.questions:
            answer = answer._replace(clues=await in_thread(lambda: clues.look_up(request.questions)))
        if not request.module:
            return answer
        found = await in_thread(lambda: host_info.has_module(request.module, self._request.target, self._env))
        return answer._replace(has_module=found)

    async def _watch_shared(self, order: p.WatchShared) -> p.Activity:
        if self._shared:
            self._shared.close()
        self._shared = None
        watch = SharedFilesWatch(order, self._folder, self._group, self._clock.now)
        activity = await watch.start()
        self._shared = watch
        return activity

    async def _run_sweep(self, sweep: Sweep, is_finished: bool) -> p.Swept:
        told = False
        if self._shared and not is_finished:
            await self._shared.before_stop()
        while (result := sweep.step()) is None:
            if sweep.lingering and not told:
                told = True
                self._warn(
                    f"killed processes are still there (pid {_pids(sweep.lingering)}), perhaps releasing GPU "
                    f"memory. They get up to {GPU_KILL_WAIT:g} s; a second Ctrl-C skips the wait"
                )
            self._group.debuggers.dismiss()
            await asyncio.wait([self._last_exit.next()], timeout=sweep.pause)
        if spared := [process for process in sweep.spared if process.pid not in self._spared]:
            self._spared.update(process.pid for process in spared)
            self._warn(
                f"the job started MPS (pid {_pids(spared)}), which is left running since others may use it\n"
                "  To end it: echo quit | nvidia-cuda-mps-control"
            )
        self._children.reap()
        self._group.close_output()
        if self._shared:
            await self._shared.after_sweep(result, is_finished)
        return result

    async def _watch_supplies(self) -> None:
        watch = ShortageWatch()
        await asyncio.sleep(_FIRST_SUPPLY_CHECK)
        while not self._group.running:
            await asyncio.sleep(_FIRST_SUPPLY_CHECK)
        while True:
            supplies = await in_thread(lambda: read_supplies(self._folder))
            self._supplies = list(supplies)
            for shortage in watch.news(supplies):
                self._uplink.send(shortage)
            await asyncio.sleep(_SUPPLY_INTERVAL)

    def _warn(self, text: str) -> None:
        self._uplink.send(p.Note(text))

    def _send_debug_line(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._uplink.signal, p.Debug(text))

    def _tick(self) -> None:
        self._loop.call_later(BEAT_INTERVAL, self._tick)
        if not self._keeper.backlog:
            self._keeper.write(HEARTBEAT)
        self._agent.tick()
        self._group.pace()
        self._group.count_down(BEAT_INTERVAL)
        if self._registration.restore():
            self._listen()
        self._registration.note_unattended(self._group.running != [] and not self._agent.hears_launcher)
        self._take_census()
        if self._agent.state is AgentState.RUNNING and (poll := self._observer.gpu_poll()):
            self._gpu_poll = asyncio.ensure_future(poll)

    def _take_census(self) -> None:
        if not self._group.workers or self._clock.now() < self._next_census:
            return
        began = time.process_time()
        ranks = {worker.process.pid: worker.rank for worker in self._group.running if worker.process}
        if self._births.any_new() or ranks != self._counted:  # a standby becomes a worker without being born
            self._counted = ranks
            found = [each.pid for each in self._children.of_the_job()[:4096]]
            self._registration.note_processes([(pid, procs.start_time(pid), ranks.get(pid)) for pid in found])
        self._registration.refresh()
        # Reading the process table is kept to a thousandth of the time, however large it is, except while
        # the job is young and still starting its helpers.
        now = self._clock.now()
        self._next_census = now + max(
            1.0, min(1000 * (time.process_time() - began), (now - self._started) / 2)
        )
