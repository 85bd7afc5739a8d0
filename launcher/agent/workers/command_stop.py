"""Keeping the rest of a watched command still while its ranks save.

As soon as one rank has exited, its launcher would kill the others, and a script would go on to its next step.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

import psutil

from launcher.agent.processes import lineage, procs
from launcher.agent.workers import stop_choice
from launcher.agent.workers.stop_choice import Candidate
from launcher.common import debuglog, runtime
from launcher.probe import parenthood

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_MOST_DESCRIPTORS = 64


class CommandStop:
    """Chooses who is signalled first, and holds the ranks' other ancestors until `release`.

    A shell is suspended. A Python cannot be, since it may serve the job's store: its hook waits in `os.waitpid`.
    """

    def __init__(
        self, trainers: list[psutil.Process], command: int, asked_by: int | None, probe_socket: str
    ) -> None:
        lines = [[trainer, *lineage.ancestors_of(trainer)] for trainer in trainers]
        self.signum, pids = stop_choice.choose(
            [[_describe(each, command) for each in line] for line in lines], asked_by
        )
        everyone = {each for line in lines for each in line}
        self.first = [each for each in everyone if each.pid in pids]
        # What stands between a signalled process and its ranks must pass the signal on.
        above = {each for line in lines for each in _above_the_signalled(line, pids)}
        held = above.difference(trainers, self.first)
        self.shells = set(filter(procs.is_shell, held))
        self.suspended: set[psutil.Process] = set()
        self._first_pids = pids
        self._held_pids = {each.pid for each in held}
        self._trainer_pids = {each.pid for each in trainers}
        self._waiting: list[Callable[[bytes], None]] = []
        self._pipes: list[int] = []
        self._flag = parenthood.stopping_flag(probe_socket) if probe_socket else None
        if self._flag:
            with debuglog.suppress(OSError):
                os.close(os.open(self._flag, os.O_CREAT, 0o600))
        outputs = {procs.descriptor(trainer, fd) for trainer in trainers for fd in (1, 2)}
        for shell in self.shells:
            if not self._keep_reading(shell, outputs):
                self.suspended.add(shell)
                procs.send(shell, signal.SIGSTOP)

    def answer(self, news: dict[str, Any], answer: Callable[[bytes], None]) -> None:
        """Answers a Python that has collected a child, or is about to signal one."""
        sender = news["pid"]
        if "signum" in news:
            # Lightning's first rank passes our SIGTERM on, and the job hangs if any rank gets two.
            is_repeated = news["signum"] == self.signum and {sender, news["child"]} <= self._first_pids
            return answer(parenthood.SKIP if is_repeated and sender != news["child"] else parenthood.GO)
        # That rank also has a thread that kills all ranks when one has exited.
        is_held = sender in self._held_pids or (sender in self._trainer_pids and not news["is_main_thread"])
        if is_held and (news["child"] in self._held_pids | self._first_pids | self._trainer_pids):
            self._waiting.append(answer)
            return answer(parenthood.WAIT)
        return answer(parenthood.GO)

    def release(self) -> None:
        """To be called when the held processes have been signalled too. It may be called again."""
        self._held_pids = self._trainer_pids = set()
        if self._flag:
            runtime.remove(self._flag)
        while self._waiting:
            self._waiting.pop()(parenthood.GO)
        while self._pipes:
            os.close(self._pipes.pop())

    def _keep_reading(self, shell: psutil.Process, outputs: set[str]) -> bool:
        """A shell in `out=$(python ...)` must take the rank's output. It is held by keeping that pipe open."""
        for fd in range(3, _MOST_DESCRIPTORS):
            target = procs.descriptor(shell, fd)
            if target.startswith("pipe:") and target in outputs and _is_for_reading(shell.pid, fd):
                with debuglog.suppress(OSError):
                    self._pipes.append(os.open(f"/proc/{shell.pid}/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK))
                return True
        return False


def _above_the_signalled(line: list[psutil.Process], pids: set[int]) -> list[psutil.Process]:
    highest = max((n for n, each in enumerate(line) if each.pid in pids), default=0)
    return line[highest + 1 :]


def _describe(process: psutil.Process, command: int) -> Candidate:
    group = None
    with debuglog.suppress(OSError):
        group = os.getpgid(process.pid)
    return Candidate(
        pid=process.pid,
        is_shell=procs.is_shell(process),
        is_python=procs.is_python(process),
        handles=frozenset(each for each in _SIGNALS if procs.handles(process, each)),
        ignores=frozenset(each for each in _SIGNALS if procs.ignores(process, each)),
        is_in_the_foreground=group == command,
    )


def _is_for_reading(pid: int, fd: int) -> bool:
    with debuglog.suppress(OSError):
        return not os.lstat(f"/proc/{pid}/fd/{fd}").st_mode & 0o200
    return False
