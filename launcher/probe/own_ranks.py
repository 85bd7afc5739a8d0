"""Noticing that a worker of a plain launch starts ranks of its own, which no probe would be in."""

from __future__ import annotations

import os
import sys

from . import rank_variables
from .debuglog import passed_over
from .hooks import wrap
from .imports import after_import
from .other_launchers import launcher_in
from .system import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# torch gives these names to the threads of a group and of its store.
_THREADS_OF_A_RANK = (b"pt_gloo", b"gloo_tcp", b"pt_nccl", b"pt_tcpstore")
_CHILDREN_LOOKED_AT = 2
_MOST_THREADS = 1024
_SHORTEST_PAUSE = 0.1
_PAUSE_PER_SECOND_OF_AGE = 0.02
_LONGEST_PAUSE = 5.0


class OwnRanks:
    """Calls `tell` once, with what starts the ranks. What a worker starts after it has joined is side work."""

    def __init__(
        self, has_joined: Callable[[], bool], tell: Callable[[str], None], tell_joined: Callable[[], None]
    ) -> None:
        self._tell_joined = tell_joined
        self._has_told_joined = False
        self._has_joined = has_joined
        self._tell = tell
        self.has_told = False
        self._numbering = rank_variables.numbering(os.environ)
        self._spawned: list[int] = []
        self._spawned_at = self._due = 0.0

    def install(self) -> None:
        # `sys.argv` lacks the module of `-m` at this time.
        self._note(launcher_in(getattr(sys, "orig_argv", None) or getattr(sys, "argv", [])))
        after_import(
            {
                "subprocess": self._watch_subprocesses,
                "torch.distributed.launcher.api": self._watch_torchrun,
                "torch.multiprocessing.spawn": self._watch_spawning,
            }
        )

    def shorten(self, pause: float) -> float:
        """The probe's pause, cut so that it wakes for the next look at the children of `mp.spawn`."""
        if not self._spawned:
            return pause
        return min(pause, max(self._due - now(), _SHORTEST_PAUSE))

    def look_at_spawned_children(self) -> None:
        if not self._spawned or now() < self._due:
            return
        self._due = now() + min((now() - self._spawned_at) * _PAUSE_PER_SECOND_OF_AGE, _LONGEST_PAUSE)
        threads = [name for pid in self._spawned for name in _thread_names(pid)]
        if any(name.startswith(_THREADS_OF_A_RANK) for name in threads):
            self._note("mp.spawn")
        if self.has_told or not threads or self._has_joined():
            self._spawned = []

    def _note(self, launcher: str | None) -> None:
        if launcher and not (self.has_told or self._has_joined()):
            self.has_told = True
            self._tell(launcher)

    def _watch_torchrun(self, api: Any) -> None:
        wrap(api, "launch_agent", before=lambda _: self._note("torchrun"))

    def _watch_subprocesses(self, subprocess: Any) -> None:
        wrap(subprocess.Popen, "_execute_child", before=self._before_a_subprocess)

    def _before_a_subprocess(self, args: tuple[Any, ...]) -> None:
        if self._has_joined():
            # The agent looks for launchers too, and would learn of the group only with the next status.
            if not self._has_told_joined:
                self._has_told_joined = True
                self._tell_joined()
            return
        command, env = args[1], args[7]
        if isinstance(command, (str, bytes)):
            self._note(launcher_in(os.fsdecode(command).split()))
        elif isinstance(command, (list, tuple)):  # an iterator would be used up
            self._note(launcher_in([os.fsdecode(word) for word in command]))
        numbering = rank_variables.numbering(env or {})
        if numbering and numbering[1] > 1 and numbering != self._numbering:
            self._note("subprocess")

    def _watch_spawning(self, spawn: Any) -> None:
        wrap(spawn.ProcessContext, "__init__", before=lambda args: self._note_spawned(args[1]))

    def _note_spawned(self, processes: list[Any]) -> None:
        if len(processes) > 1:  # an only child may join in the worker's place
            self._spawned_at = self._due = now()
            self._spawned = [each.pid for each in processes[:_CHILDREN_LOOKED_AT]]


def _thread_names(pid: int) -> list[bytes]:
    """Empty for a process that has ended."""
    names = []
    try:
        for thread in os.listdir(f"/proc/{pid}/task")[:_MOST_THREADS]:
            with open(f"/proc/{pid}/task/{thread}/comm", "rb", buffering=0) as file:
                names.append(file.read(16))
    except OSError:
        passed_over()
    return names
