"""Looks at the training thread now and then: is it waiting for others, and if not, on which line is it?"""

from __future__ import annotations

import _thread
import os
import sys
import time

from . import frames
from .horovod_ops import HorovodOps
from .torch_ops import TorchOps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_BUSY_INTERVAL = 0.05
_IDLE_INTERVAL = 0.5
_IDLE_AFTER = 10.0
_LINES_HALF_LIFE = 20.0
_LINES_REPORTED = 8


class Sampler:
    def __init__(self, address: str) -> None:
        self.torch = TorchOps()
        self.horovod = HorovodOps(address)
        self.main_thread = _thread.get_ident()
        self._has_peers = os.environ.get("WORLD_SIZE", "1") != "1"
        self._progress: object = None
        self._changed = time.monotonic()
        self._marks = 0
        self._at: frames.Frame | None = None
        self._waiting = False
        self._sampled = self._waited = self._recent = 0.0
        self._lines: dict[frames.Frame, float] = {}
        self._steps: list[tuple[int, float]] = []  # the first and the latest that were seen, with their times

    def next_pause(self) -> float:
        if not (self._has_peers and self._marks and time.monotonic() - self._changed < _IDLE_AFTER):
            return _IDLE_INTERVAL
        # Uneven, so that it cannot fall in step with the training loop.
        return _BUSY_INTERVAL * (0.5 + os.urandom(1)[0] / 255)

    def sample(self, weight: float) -> None:
        frame = self._training_frame()
        # The stack moves on as soon as this thread lets go of the GIL, so it is read first.
        call = self._blocking_call(frame)
        self._at = frames.location(frame)
        name = call and call.f_code.co_name
        progress = self.torch.progress(), self.horovod.progress(), name, self.torch.steps
        self._waiting = call is not None or self.torch.waits_in_native_code(frame, _main_thread_is_asleep)
        if progress != self._progress:
            self._progress, self._changed = progress, time.monotonic()
            self._marks += bool(call or self.torch.has_communicated or self.horovod.submitted)
        if self.torch.steps and not self._steps:
            # Loading and compiling before the first step would drown a slow rank's extra time.
            self._lines, self._recent = {}, 0.0
        if self.torch.steps and (not self._steps or self._steps[-1][0] != self.torch.steps):
            self._steps[1:] = [(self.torch.steps, time.monotonic())]
        if self._marks and name not in ("init", "init_process_group"):
            self._count(weight)

    def status(self) -> dict[str, Any]:
        busiest = sorted(self._lines.items(), key=lambda item: -item[1])[:_LINES_REPORTED]
        (first, began), (last, ended) = (self._steps[0], self._steps[-1]) if self._steps else ((0, 0), (0, 0))
        return {
            "marks": self._marks,
            "quiet": round(time.monotonic() - self._changed, 2),
            "waiting": self._waiting,
            "at": self._at,
            "steps": self.torch.steps,
            "step_seconds": (ended - began) / (last - first) if last > first else None,
            "sampled": round(self._sampled, 3),
            "waited": round(self._waited, 3),
            "lines": [(os.path.basename(f[0]), f[1], f[2], round(t / self._recent, 3)) for f, t in busiest],
        }

    def glance(self) -> dict[str, Any]:
        return {**self.status(), "stack": frames.stack(self._training_frame())}

    def snapshot(self, final: bool = False) -> dict[str, Any]:
        self.sample(0)
        frame = None if final else self._training_frame()
        stack = frames.stack(frame)
        torch, horovod = self.torch.details(frame, final), self.horovod.details(frame)
        operations = horovod["operations"] + torch["operations"]
        return {**self.status(), **torch, **horovod, "operations": operations, "stack": stack}

    def _blocking_call(self, frame: FrameType | None) -> FrameType | None:
        return self.horovod.blocking_call(frame) or self.torch.blocking_call(frame)

    def _training_frame(self) -> FrameType | None:
        """The main thread's, unless that only waits for another thread that does the communicating."""
        threads = sys._current_frames()
        del threads[_thread.get_ident()]  # our own frame would hold all the others in a cycle
        main = threads.get(self.main_thread)
        if main is not None and main.f_globals.get("__name__") == "threading":
            return next((frame for frame in threads.values() if self._blocking_call(frame)), main)
        return main

    def _count(self, weight: float) -> None:
        self._sampled += weight
        self._recent += weight
        if self._waiting:
            self._waited += weight
        elif self._at and weight:
            self._lines[self._at] = self._lines.get(self._at, 0.0) + weight
        if self._recent > 2 * _LINES_HALF_LIFE:
            self._recent /= 2
            self._lines = {line: spent / 2 for line, spent in self._lines.items() if spent > _BUSY_INTERVAL}


def _main_thread_is_asleep() -> bool:
    try:
        with open(f"/proc/self/task/{os.getpid()}/stat", "rb", buffering=0) as file:
            return file.read(200).rpartition(b")")[2][1:2] == b"S"
    except OSError:
        return True
