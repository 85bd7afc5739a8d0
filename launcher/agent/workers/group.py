"""One host's workers: starting them, passing on their output, and reporting their ends."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Any

import psutil

from launcher.agent import system
from launcher.agent.processes import procs
from launcher.agent.processes.children import COULD_NOT_START, Children
from launcher.agent.processes.registry import Registration
from launcher.agent.uplink import Uplink
from launcher.agent.workers import activity, pinning
from launcher.agent.workers.debuggers import Debuggers
from launcher.agent.workers.forkserver import ForkServer
from launcher.agent.workers.probes import Probe, Probes, with_site_hook
from launcher.agent.workers.standbys import Standbys, WorkerStart
from launcher.agent.workers.stdin import Stdin
from launcher.agent.workers.task_ends import TaskEnd
from launcher.common import debuglog, runtime
from launcher.common.backtraces import without_native_frames
from launcher.common.reports import Error
from launcher.common.timing import BEAT_INTERVAL
from launcher.protocol import (
    Cut,
    DebuggerEvent,
    Exited,
    Forwarded,
    Note,
    Output,
    Raised,
    Result,
    Start,
    Started,
    WorkerSpec,
)
from launcher.protocol.channel import PIECE_BYTES, Lane

_STDERR_KEPT = 64 << 10  # NCCL's reason for an abort stands above pages of C++ frames
_STDERR_SENT = 8192
_READ_BYTES = 1 << 16


class WorkerProcess:
    """One worker on this host, from the order to start it until its exit."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.number = spec["number"]
        self.rank = spec["rank"]
        """The rank that its variables give it, under which its probe's evidence is reported."""
        self.task = spec["task"]
        self.gpu = spec["gpu"]
        self.gpu_memory = self.peak_gpu_memory = 0
        self.process: psutil.Process | None = None
        self.code: int | None = None
        self.asked = False
        self.stderr = b""
        self.end: TaskEnd | None = None
        self.seconds_left = float("inf")
        self.is_stopped = False
        """These three are for a task."""


class WorkerGroup:
    """Starts this host's workers, passes on their output, and reports their exits."""

    def __init__(
        self,
        children: Children,
        uplink: Uplink,
        registration: Registration,
        env: dict[str, str],
        on_exit: Callable[[], None],
        grace: float,
    ) -> None:
        self.stdin = Stdin()
        self._grace = grace
        self._has_told_of_leftovers = False
        self.workers: dict[int, WorkerProcess] = {}
        """By their numbers."""
        self.standbys = Standbys(children, lambda text: uplink.send(Note(text)))
        self.probes = Probes(self._raised, self.standbys.learn)
        self.debuggers = Debuggers(self._paused_in_pdb)
        self.forks = ForkServer(children, lambda text: uplink.send(Note(text)))
        self._registration = registration
        self._starting: set[asyncio.Future[None]] = set()
        self._children = children
        self._oom_kills: dict[str, int] = {}
        self._last_start = 0.0
        self._uplink = uplink
        self._env = env
        self._on_exit = on_exit
        self._pipes: dict[int, tuple[WorkerProcess, int]] = {}
        self._paused = self._is_dismissed = self._independent = self._has_function = False
        self._loop = asyncio.get_running_loop()

    @property
    def running(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers.values() if worker.code is None]

    @property
    def failed(self) -> bool:
        return not self._independent and any(worker.code for worker in self.workers.values())

    @property
    def is_young(self) -> bool:
        """Short tasks would come and go unseen at the usual rate of looking."""
        return time.monotonic() - self._last_start < 30

    def take_chunk(self, offset: int, data: bytes) -> None:
        with open(self._registration.path("scratch-call"), "ab" if offset else "wb") as file:
            file.write(data)
        self._has_function = True

    def start(self, order: Start) -> None:
        self._independent = order.independent
        self._is_dismissed = False
        for spec in order.workers:
            worker = self.workers[spec["number"]] = WorkerProcess(spec)
            worker.seconds_left = (order.timeout or float("inf")) + BEAT_INTERVAL
            self.probes.forget(worker.number)
        task = asyncio.ensure_future(self._start(order))
        self._starting.add(task)
        task.add_done_callback(self._starting.discard)

    async def _start(self, order: Start) -> None:
        self._oom_kills = activity.oom_kills()
        self._last_start = time.monotonic()
        shared = {**order.defaults, **self._env, **order.env}
        if order.preload and order.workers:
            common = dict(set.intersection(*(set(spec["env"].items()) for spec in order.workers)))
            await self.forks.prepare(order.preload, order.workers[0]["argv"], {**shared, **common})
        if order.probe:
            shared |= self.probes.variables(shared)
        if order.standby and "LAUNCH_PROBE" in shared:
            shared["LAUNCH_LOG_IMPORTS"] = "1"
        self.standbys.close(keep=self.workers)
        for spec in order.workers:
            worker = self.workers[spec["number"]]
            try:
                argv = list(map(system.as_local, spec["argv"]))
                env = {**shared, **self._files(worker), **spec["env"]}
                pid = await self._spawn(
                    worker, argv, env, spec["cpus"], reads_stdin=worker.number == order.stdin
                )
                self._uplink.send(Started([(worker.number, pid)]))
            except (OSError, ValueError) as error:
                worker.stderr = f"cannot start {spec['argv'][0]}: {error}\n".encode(errors="replace")
                self._exited(worker, COULD_NOT_START, 0)
            await asyncio.sleep(0)  # heartbeats go on, however many workers there are

    def _files(self, worker: WorkerProcess) -> dict[str, str]:
        """Where torch's @record writes an error, and where a function is read from and its result goes."""
        names = {"TORCHELASTIC_ERROR_FILE": f"error-{worker.number}"}
        if self._has_function:
            names |= {"LAUNCH_CALL": "call", "LAUNCH_RESULT": f"result-{worker.number}"}
        try:
            return {variable: self._registration.path(f"scratch-{name}") for variable, name in names.items()}
        except OSError:
            debuglog.passed_over()
            return {}

    def worker_above(self, rank: int) -> WorkerProcess | None:
        return next((worker for worker in self.workers.values() if worker.rank == rank), None)

    def probe_of(self, rank: int) -> Probe | None:
        worker = self.worker_above(rank)
        return self.probes.of(worker.number) if worker else None

    def trainers(self, worker: WorkerProcess, table: procs.Table) -> list[psutil.Process]:
        if worker.process is None or worker.code is not None:
            return []
        return self.probes.processes_of(worker.number) or table.trainers(worker.process)

    def dismiss(self) -> list[psutil.Process]:
        """Marks the running workers as asked to stop, and returns the processes to ask."""
        self._children.reap()  # whoever is dead already did not die of this
        self._is_dismissed = True
        self.stdin.end_attempt()
        for task in self._starting:
            task.cancel()
        for worker in self.running:
            if worker.end:
                worker.end.hand_over()
        for worker in self.running:
            worker.asked = True
            if worker.process is None:
                self._exited(worker, -signal.SIGTERM, 0)
        table = procs.Table()
        return [trainer for worker in self.running for trainer in self.trainers(worker, table)]

    def end_task(self, task: int) -> None:
        for worker in self.running:
            if worker.task == task:
                worker.seconds_left = 0
                worker.is_stopped = True
        self.count_down(0)

    def count_down(self, seconds: float) -> None:
        """Ends the tasks whose time is up. Each has one heartbeat more, since its first may come at once."""
        if not self._independent:
            return
        for worker in self.running:
            if worker.process:
                worker.seconds_left -= seconds
            if worker.seconds_left <= 0 and worker.end and not (worker.end.has_begun or worker.asked):
                reason = "stopped" if worker.is_stopped else "timeout"
                self._uplink.send(Cut(worker.number, reason, self._last_frame(worker)))
                worker.end.cut(self.trainers(worker, procs.Table()))

    def _last_frame(self, worker: WorkerProcess) -> list[Any] | None:
        probe = self.probes.of(worker.number)
        at = probe.status.get("at") if probe else None
        return list(at) if at else None

    def forward(self, signum: int, is_unsent: bool = True) -> None:
        """Sends the signal to each worker that handles it, unless Slurm has, and reports how many do."""
        deaf = []
        table = procs.Table()
        for worker in self.running:
            # A shell that traps the signal passes it on itself, or not; either way, only one of them gets it.
            handling = [process for process in self.trainers(worker, table) if procs.handles(process, signum)]
            if not handling and worker.process and procs.handles(worker.process, signum):
                handling = [worker.process]
            if not (handling or is_unsent):  # it has survived the signal, so it had a handler a moment ago
                handling = [each for each in self.trainers(worker, table) if not procs.ignores(each, signum)]
            if is_unsent:
                for process in handling:
                    procs.send(process, signum)
            if not handling:
                deaf.append(str(worker.rank))
        self._uplink.send(Forwarded(signum, len(self.running) - len(deaf)))
        if deaf and is_unsent:
            noun = "rank" if len(deaf) == 1 else "ranks"
            who = f"{noun} {', '.join(deaf)}"
            name = signal.Signals(signum).name
            self._uplink.send(Note(f"{name} was not sent to {who}: without a handler it would be fatal"))

    def pace(self) -> None:
        """Lets a flood of output wait in the pipes while the launcher is catching up."""
        if self._paused != self._uplink.congested:
            self._paused = not self._paused
            for fd in self._pipes:
                if self._paused:
                    self._loop.remove_reader(fd)
                else:
                    self._loop.add_reader(fd, self._read, fd)

    def close_output(self, worker: WorkerProcess | None = None) -> None:
        """One worker's, or all. Does not wait for the pipes' ends: a process that survived teardown may hold them."""
        for fd in [fd for fd, (owner, _) in self._pipes.items() if worker in (None, owner)]:
            self._drain(fd)
            if fd in self._pipes:
                self._close(fd)

    async def _spawn(
        self, worker: WorkerProcess, argv: list[str], env: dict[str, str], cpus: str, reads_stdin: bool
    ) -> int:
        with contextlib.ExitStack() as theirs:
            ends = []
            for stream in (1, 2):
                ours, end = os.pipe()
                theirs.callback(os.close, end)
                ends.append(end)
                os.set_blocking(ours, False)
                self._pipes[ours] = worker, stream
                if not self._paused:
                    self._loop.add_reader(ours, self._read, ours)
            on_exit = functools.partial(self._reaped, worker)
            stdin = subprocess.DEVNULL
            pid = None
            if reads_stdin:  # a process that is running already cannot be given one
                stdin = self.stdin.open()
                theirs.callback(os.close, stdin)
            else:
                pid = await self.standbys.promote(worker.number, WorkerStart(argv, env, cpus), ends)
                pid = pid or await self.forks.fork(argv, env, ends)
            if pid:
                self._children.watch(pid, on_exit)
                with debuglog.suppress(OSError):  # it has died already
                    pinning.pin(pid, cpus)
            else:
                hooked = with_site_hook(env) if "LAUNCH_PROBE" in env else env
                with pinning.inherited(cpus):
                    pid = self._children.start(argv, hooked, (stdin, ends[0], ends[1]), on_exit)
        if "LAUNCH_LOG_IMPORTS" in env:
            self.standbys.prepare(worker.number, WorkerStart(argv, env, cpus))
        with debuglog.suppress(psutil.NoSuchProcess):  # its program has failed to load just now
            worker.process = psutil.Process(pid)
        if worker.task is not None:
            worker.end = TaskEnd(self._children, pid, worker.number, self._grace, bool(worker.gpu))
        return pid

    def _reaped(self, worker: WorkerProcess, code: int, peak_memory: int) -> None:
        if worker.end is None or worker.asked:
            return self._exited(worker, code, peak_memory)
        worker.end.after_exit(functools.partial(self._task_ended, worker, code, peak_memory))

    def _task_ended(self, worker: WorkerProcess, code: int, peak_memory: int) -> None:
        if worker.end and worker.end.leftovers and not self._has_told_of_leftovers:
            self._has_told_of_leftovers = True
            left = (
                f"task {worker.task} left a process behind, which was ended: {worker.end.leftovers[0][:80]}"
            )
            self._uplink.send(Note(f"{left}\n  The next task waits for such processes, for up to --grace."))
        if not self._is_dismissed:  # or else they may still be passing its output on
            self.close_output(worker)
        self._exited(worker, code, peak_memory)

    def _exited(self, worker: WorkerProcess, code: int, peak_memory: int) -> None:
        worker.code = code
        self._drain_all_of(worker.number)
        stderr = ""
        evidence = {}
        if code:
            stderr = without_native_frames(worker.stderr.decode(errors="replace"))[-_STDERR_SENT:]
            evidence = activity.memory_evidence(self._oom_kills)
        evidence["peak_gpu_memory"] = worker.peak_gpu_memory or None
        files = self._files(worker)
        recorded = files.get("TORCHELASTIC_ERROR_FILE", "")
        result = files.get("LAUNCH_RESULT", "")
        evidence["recorded"] = system.read(recorded)
        with debuglog.suppress(OSError), open(result, "rb") as file:
            while piece := file.read(PIECE_BYTES):
                self._uplink.send(Result(worker.number), piece, Lane.BULK)
        runtime.remove(recorded, result)
        self.probes.catch_up()
        if probe := self.probes.of(worker.number):
            evidence["last"] = probe.last_words()
            evidence["crash"] = probe.crash.decode(errors="replace")
            if worker.task is not None and not code:  # it would be kept for as long as the sweep lasts
                last = evidence.pop("last")
                if last.get("cpu_only") or probe.status.get("cpu_only"):
                    evidence["last"] = {key: last.get(key) for key in ("progress_count", "steps", "cpu_only")}
        self._uplink.send(Exited(worker.number, code, worker.asked, stderr, peak_memory, evidence))
        self._on_exit()

    def _raised(self, probe: Probe, error: Error) -> None:
        worker = self.workers.get(probe.worker)
        # Behind a wrapper it is the wrapper that decides whether this is a failure.
        if worker and worker.process and worker.process.pid == probe.pid and not worker.asked:
            self._uplink.send(Raised(worker.rank, error))

    def _paused_in_pdb(self, paused: DebuggerEvent) -> None:
        if worker := self.worker_above(paused.rank):
            self._drain_all_of(worker.number)  # what it printed on the way belongs above the prompt
        self._uplink.send(paused)

    def _drain_all_of(self, worker: int) -> None:
        for fd in [fd for fd, (owner, _) in self._pipes.items() if owner.number == worker]:
            self._drain(fd)

    def _drain(self, fd: int) -> None:
        for _ in range(17):  # more than the largest pipe holds, but not for ever
            if not self._read(fd):
                break

    def _read(self, fd: int) -> bool:
        worker, stream = self._pipes[fd]
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return False
        if not data:
            self._close(fd)
            return False
        if stream == 2:
            worker.stderr = (worker.stderr + data)[-_STDERR_KEPT:]
        self._uplink.send(Output(worker.number, stream, worker.task), data, Lane.OUTPUT)
        self.pace()
        return True

    def _close(self, fd: int) -> None:
        worker, stream = self._pipes.pop(fd)
        self._loop.remove_reader(fd)
        os.close(fd)
        self._uplink.send(Output(worker.number, stream, worker.task), lane=Lane.OUTPUT)
