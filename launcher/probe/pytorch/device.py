"""What torch knows of the worker's GPU: whether it has work queued, and how much memory its tensors take."""

from __future__ import annotations

import sys

from ..debuglog import passed_over
from ..system import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .captures import Captures

_READ_INTERVAL = 2.0


def uses_gpu() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True


class Device:
    def __init__(self, captures: Captures) -> None:
        self.memory: tuple[int, int, int] | None = None
        """The bytes of tensors at the end of a step, the most at any time, and the GPU's size."""
        self._captures = captures
        self._stream: Any = None
        self._read_at = 0.0

    def after_step(self, _: int) -> None:
        """In the training thread, whose device and stream no other thread can ask for."""
        if now() < self._read_at or not uses_gpu() or self._captures.is_under_way:
            return
        cuda, self._read_at = sys.modules["torch.cuda"], now() + _READ_INTERVAL
        self._stream = cuda.current_stream()
        allocated = cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        size = cuda.get_device_properties(self._stream.device).total_memory
        self.memory = int(allocated["current"]), int(allocated["peak"]), int(size)

    def has_work(self) -> bool | None:
        """Whether the training's stream is still busy. None before the first step, in a capture, or after a fault."""
        try:
            is_done = self._captures.outside_of_any(self._stream.query) if self._stream is not None else None
        except RuntimeError:  # the device has failed
            passed_over()
            self._stream, self._read_at, is_done = None, float("inf"), None
        return None if is_done is None else not is_done
