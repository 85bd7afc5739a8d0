"""The agent's side of `--preload`."""

from __future__ import annotations

import asyncio
import json
import signal
from collections.abc import Callable

import psutil

from launcher.agent.processes.children import HANDOVER_WAIT, Children, Helper
from launcher.agent.workers.probes import with_site_hook
from launcher.agent.workers.standbys import without_arguments
from launcher.common import debuglog
from launcher.common.waiting import within

_IMPORT_TIMEOUT = 600.0


class ForkServer:
    """Forks workers from a process that has imported their libraries, and keeps that process for restarts."""

    def __init__(self, children: Children, warn: Callable[[str], None]) -> None:
        self._children = children
        self._warn = warn
        self._helper: Helper | None = None
        self._command: list[str] = []
        self._given_up = False
        self._turn = asyncio.Lock()

    async def prepare(self, modules: list[str], argv: list[str], env: dict[str, str]) -> None:
        async with self._turn:  # independent tasks are started one by one
            if not (self._helper or self._given_up):
                await self._start(modules, argv, env)

    async def _start(self, modules: list[str], argv: list[str], env: dict[str, str]) -> None:
        self._command = without_arguments(argv)
        blanks = {"LAUNCH_RANK": " " * 5, "LAUNCH_GPU": " " * 48}
        try:
            env = {**with_site_hook(env), **blanks, "LAUNCH_PRELOAD": ",".join(modules)}
            self._helper = self._children.start_helper(self._command, env)
            answer = await within(_IMPORT_TIMEOUT, self._helper.read_line())
            problem: str = json.loads(answer) if answer else "the import crashed"
        except (OSError, ValueError, asyncio.TimeoutError) as error:
            problem = str(error) or "the import did not finish"
        except asyncio.CancelledError:
            self.close()
            raise
        if problem:
            self._give_up(problem)

    async def fork(self, argv: list[str], env: dict[str, str], outputs: list[int]) -> int | None:
        """The pid of a new worker, which has not been reaped yet. None: start it normally.

        The worker runs nothing before it gets our last word. So one that comes too late, or after we were
        cancelled, only exits.
        """
        if self._helper and not self._children.is_helper(self._helper.pid):
            self.close()  # it has died
        if (helper := self._helper) is None or argv[: len(self._command)] != self._command:
            return None
        order = {"argv": argv, "args": argv[len(self._command) :], "env": env}
        request = json.dumps(order).encode() + b"\n"
        try:
            conversation = helper.open_conversation()
            try:
                conversation.pass_descriptors(outputs)
                pid = int(await within(HANDOVER_WAIT, conversation.read_line(after=request)))
                if pid and psutil.pid_exists(pid):
                    conversation.end_line()
                    return pid
                if not pid and self._helper is helper:
                    self.close()  # its libraries are out of date; the next attempt or task gets a new one
            finally:
                conversation.hang_up()
        except asyncio.TimeoutError:
            self._give_up(f"a fork did not finish in {HANDOVER_WAIT:g} s")
        except (OSError, ValueError):  # it was killed; the next attempt gets a new one
            debuglog.passed_over()
            if self._helper is helper:
                self.close()
        return None

    def close(self) -> None:
        if self._helper:
            self._helper.end(signal.SIGKILL)
            self._helper = None

    def _give_up(self, why: str) -> None:
        if not self._given_up:
            self._warn(f"--preload is not used, since {why}; the workers start normally")
        self._given_up = True
        self.close()
