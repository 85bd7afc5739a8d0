"""The agent's side of `--standby`: a waiting process for each rank, which is told what the running one imports."""

from __future__ import annotations

import asyncio
import json
import signal
from collections.abc import Callable, Container
from typing import Any

from launcher.agent.processes.children import HANDOVER_WAIT, Children, Helper
from launcher.agent.workers.probes import with_site_hook
from launcher.common import debuglog
from launcher.common.records import NamedTuple
from launcher.common.waiting import within

_HEAD_START = 2.0  # of the workers, whose own start must not be slowed
_STEPS_AT_ONCE = 100  # so that the socket always has room for a start
_MOST_STEPS = 50_000
# No library reads these as it is imported. If any other variable differs, the standby is of no use.
_OF_ONE_ATTEMPT = (
    *("MASTER_ADDR", "MASTER_PORT", "HOROVOD_GLOO_RENDEZVOUS_ADDR", "HOROVOD_GLOO_RENDEZVOUS_PORT"),
    *("TORCHELASTIC_RESTART_COUNT", "COLUMNS", "LAUNCH_LOG_IMPORTS"),
)


class _Standby(NamedTuple):
    helper: Helper
    identity: object


class _Lesson:
    """What a rank has imported, over all attempts."""

    def __init__(self) -> None:
        self.steps: list[Any] = []
        self.own: set[str] = set()
        self.known: set[str] = set()
        self.has_grown = asyncio.Event()


class Standbys:
    def __init__(self, children: Children, warn: Callable[[str], None]) -> None:
        self._children = children
        self._warn = warn
        self._lessons: dict[int, _Lesson] = {}
        self._waiting: dict[int, _Standby] = {}
        self._teaching: dict[int, asyncio.Future[None]] = {}
        self._given_up = False

    def learn(self, rank: int, steps: list[Any]) -> None:
        if (lesson := self._lessons.get(rank)) is None:
            return
        for step in steps[: _MOST_STEPS - len(lesson.steps)]:
            if step[0] == "own":
                lesson.own.add(step[1].partition(".")[0])
            elif step[0] == "env" or step[1] not in lesson.known:
                lesson.steps.append(step)
                lesson.known.update([step[1]] if step[0] == "import" else [])
        lesson.has_grown.set()

    def prepare(self, rank: int, argv: list[str], env: dict[str, str]) -> None:
        """Has a standby follow the worker that has just been started like this."""
        if not self._given_up:
            lesson = self._lessons.setdefault(rank, _Lesson())
            lesson.own.update([argv[3].partition(".")[0]] if argv[2] == "-m" else [])
            self._teaching[rank] = asyncio.ensure_future(self._teach(rank, lesson, argv, env))

    async def promote(
        self, rank: int, argv: list[str], env: dict[str, str], outputs: list[int]
    ) -> int | None:
        """Makes the rank's standby its worker, and returns its pid. None: start it normally."""
        if teaching := self._teaching.pop(rank, None):
            teaching.cancel()
        if (standby := self._waiting.pop(rank, None)) is None:
            return None
        helper, is_worker = standby.helper, False
        start = {
            "args": argv[len(_command(argv)) :],
            "env": env,
            "argv": argv,
            "fresh_env": with_site_hook(env),
        }
        try:
            if standby.identity == _identity(argv, env):
                helper.pass_descriptors(outputs)
                await within(HANDOVER_WAIT, helper.write(json.dumps({"start": start}).encode()))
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
        """Ends the standbys of all other ranks."""
        for rank in [rank for rank in self._teaching if rank not in keep]:
            self._teaching.pop(rank).cancel()
            if standby := self._waiting.pop(rank, None):
                standby.helper.end(signal.SIGKILL)

    async def _teach(self, rank: int, lesson: _Lesson, argv: list[str], env: dict[str, str]) -> None:
        await asyncio.sleep(_HEAD_START)
        if not lesson.steps:
            await lesson.has_grown.wait()
        with debuglog.suppress(OSError):
            helper = self._children.start_helper(argv, {**with_site_hook(env), "LAUNCH_STANDBY": "1"})
            self._waiting[rank], taught, request = _Standby(helper, _identity(argv, env)), 0, b""
            while (answer := await helper.read_line(after=request)) == b"ready\n":
                if taught == len(lesson.steps):
                    debuglog.debug(f"the standby of rank {rank} is ready")
                    lesson.has_grown.clear()
                    await lesson.has_grown.wait()
                steps = lesson.steps[taught : taught + _STEPS_AT_ONCE]
                request = json.dumps({"steps": steps, "own": sorted(lesson.own)}).encode() + b"\n"
                taught += len(steps)
            if answer == b"paused\n":
                return debuglog.debug(f"the standby of rank {rank} stops before the GPU")
            if answer and not self._given_up:
                self._given_up = True
                why = answer.decode(errors="replace").splitlines()[0]
                self._warn(f"--standby is not used, since {why}; restarts import everything")
            self._waiting.pop(rank).helper.end(signal.SIGKILL)


def _command(argv: list[str]) -> list[str]:
    return argv[: 4 if argv[2] == "-m" else 3]


def _identity(argv: list[str], env: dict[str, str]) -> object:
    return _command(argv), {name: value for name, value in env.items() if name not in _OF_ONE_ATTEMPT}
