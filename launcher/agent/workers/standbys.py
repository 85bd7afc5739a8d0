"""The agent's side of `--standby`: a waiting process for each worker, which is told what the running one imports."""

from __future__ import annotations

import asyncio
import json
import signal
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from launcher.agent.processes.children import HANDOVER_WAIT, Children, Helper
from launcher.agent.workers import pinning
from launcher.agent.workers.probes import with_site_hook
from launcher.common import debuglog
from launcher.common.waiting import within
from launcher.probe.libraries import OF_ONE_ATTEMPT

_HEAD_START = 2.0  # of the workers, whose own start must not be slowed
_MOST_STEPS = 2000


class WorkerStart(NamedTuple):
    """The command, variables and CPUs with which a worker is started."""

    argv: list[str]
    env: dict[str, str]
    cpus: str


class _Standby(NamedTuple):
    """A process that waits to become a worker."""

    helper: Helper
    identity: object


class _Imports:
    """What a running worker has imported, as the numbered steps of `probe/import_log.py`."""

    def __init__(self, start: WorkerStart) -> None:
        self.start = start
        self.steps: list[Any] = []
        self.have_grown = asyncio.Event()


class Standbys:
    """Starts a standby for each worker, passes on that worker's imports, and hands it over at the restart."""

    def __init__(self, children: Children, warn: Callable[[str], None]) -> None:
        self._children = children
        self._warn = warn
        self._imports: dict[int, _Imports] = {}
        self._waiting: dict[int, _Standby] = {}
        self._following: dict[int, asyncio.Future[None]] = {}
        self._given_up = False

    def learn(self, worker: int, steps: list[Any]) -> None:
        if worker not in self._following:
            return
        if steps[0][0] == 0 and self._imports[worker].steps:  # the worker has started afresh
            self.prepare(worker, self._imports[worker].start)
        imports = self._imports[worker]
        imports.steps += steps[: _MOST_STEPS - len(imports.steps)]
        imports.have_grown.set()

    def prepare(self, worker: int, start: WorkerStart) -> None:
        """Has a standby follow the worker that has just been started like this."""
        self._end(worker)
        if not self._given_up:
            self._imports[worker] = _Imports(start)
            self._following[worker] = asyncio.ensure_future(
                self._keep_a_standby(worker, self._imports[worker])
            )

    async def promote(self, worker: int, start: WorkerStart, outputs: list[int]) -> int | None:
        """Turns the standby into the worker, and returns its pid. None: start it normally."""
        if following := self._following.pop(worker, None):
            following.cancel()
        if (standby := self._waiting.pop(worker, None)) is None:
            return None
        helper = standby.helper
        is_worker = False
        order = {
            "args": start.argv[len(without_arguments(start.argv)) :],
            "env": start.env,
            "argv": start.argv,
            "fresh_env": with_site_hook(start.env),
        }
        try:
            if standby.identity == _identity(start):
                helper.pass_descriptors(outputs)
                await within(HANDOVER_WAIT, helper.write(json.dumps({"start": order}).encode()))
                self._children.reap()
                if self._children.is_helper(helper.pid):
                    helper.end_line()  # it starts on this, and from here on nothing waits or can be cancelled
                    is_worker = True
        except (OSError, asyncio.TimeoutError):
            debuglog.passed_over()
        finally:
            if not is_worker:
                helper.end(signal.SIGKILL)
        return self._children.release(helper) if is_worker else None

    def close(self, keep: Container[int] = ()) -> None:
        """Ends the standbys of all other workers."""
        for worker in [worker for worker in self._following if worker not in keep]:
            self._end(worker)

    def _end(self, worker: int) -> None:
        if following := self._following.pop(worker, None):
            following.cancel()
        if standby := self._waiting.pop(worker, None):
            standby.helper.end(signal.SIGKILL)

    async def _keep_a_standby(self, worker: int, imports: _Imports) -> None:
        await asyncio.sleep(_HEAD_START)
        await imports.have_grown.wait()
        limit = _MOST_STEPS
        with debuglog.suppress(OSError):
            while True:
                answer, _, why = (await self._run_a_standby(worker, imports, limit)).partition(" ")
                if answer == "paused":
                    return debuglog.debug(f"the standby of worker {worker} stops before the GPU")
                debuglog.debug(f"the standby of worker {worker} has ended: {answer} {why}")
                self._waiting.pop(worker).helper.end(signal.SIGKILL)
                if answer != "omit":
                    break
                limit = int(why.partition(" ")[0])
            if answer == "refuse" and not self._given_up:
                self._given_up = True
                self._warn(f"--standby is not used, since {why}; restarts import everything")

    async def _run_a_standby(self, worker: int, imports: _Imports, limit: int) -> str:
        """Passes on up to `limit` steps. Returns the first answer other than `ready`, which is empty if it has died."""
        start = imports.start
        env = {**with_site_hook(start.env), "LAUNCH_STANDBY": "1"}
        with pinning.inherited(start.cpus):  # libraries size their thread pools as they are imported
            helper = self._children.start_helper(without_arguments(start.argv), env)
        self._waiting[worker] = _Standby(helper, _identity(start))
        sent = 0
        request = b""
        while (answer := await helper.read_line(after=request)) == b"ready\n":
            while sent >= min(len(imports.steps), limit):
                debuglog.debug(f"the standby of worker {worker} is ready")
                imports.have_grown.clear()
                await imports.have_grown.wait()
            debuglog.debug(f"the standby of worker {worker} comes to {imports.steps[sent][1]['module']}")
            request = json.dumps({"steps": [imports.steps[sent]]}).encode() + b"\n"
            sent += 1
        return answer.decode(errors="replace").strip()


def without_arguments(argv: list[str]) -> list[str]:
    """`python -u SCRIPT` or `python -u -m MODULE`. A process that waits to become a worker is started like this."""
    return argv[: 4 if argv[2] == "-m" else 3]


def _identity(start: WorkerStart) -> object:
    """A standby can become only a worker that agrees with it in all of this."""
    variables = {name: value for name, value in start.env.items() if name not in OF_ONE_ATTEMPT}
    return without_arguments(start.argv), variables, start.cpus
