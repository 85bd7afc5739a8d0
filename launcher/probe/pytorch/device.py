"""What is known of the worker's GPU: whether it has work queued and gets on with it, and how much its tensors take."""

from __future__ import annotations

import os
import sys

from ..debuglog import passed_over
from ..system import now
from .driver import Driver, DriverError, QueryThread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import TypeVar

    from .captures import Captures

    T = TypeVar("T")

_READ_INTERVAL = 2.0
_PATIENCE = 0.05
_LOCKED_AFTER = 0.25
_MOST_GPUS = 16


def uses_gpu() -> bool:
    return getattr(sys.modules.get("torch.cuda"), "_initialized", False) is True


class Device:
    """No method here waits for CUDA for more than a moment. Each gives None where it has no answer."""

    def __init__(self, captures: Captures) -> None:
        self.memory: tuple[int, int, int] | None = None
        """The bytes of tensors at the end of a step, the most at any time, and the GPU's size."""
        self.has_failed = False
        self.queries = QueryThread()
        self._captures = captures
        self._driver: Driver | None = None
        self._has_no_driver = False
        self._ordinal: int | None = None
        self._stepped_on = 0, 0  # the GPU and the stream of the latest step
        self._read_at = 0.0
        self._marker: int | None = None
        self._marked_at: float | None = None
        self.advanced_at = 0.0
        """When the training's stream was last seen to have got past a marker."""

    def after_step(self, _: int) -> None:
        """In the training thread, whose device and stream no other thread can ask for."""
        if now() < self._read_at or self.has_failed or not uses_gpu() or self._captures.is_under_way:
            return
        cuda, self._read_at = sys.modules["torch.cuda"], now() + _READ_INTERVAL
        stream = cuda.current_stream()
        self._stepped_on = stream.device.index, stream.cuda_stream
        allocated = cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        size = cuda.get_device_properties(stream.device).total_memory
        self.memory = int(allocated["current"]), int(allocated["peak"]), int(size)

    def has_work(self) -> bool | None:
        """Whether the training's stream is still busy."""
        return self._ask(lambda driver: not driver.is_idle(self._stream), _PATIENCE)

    def locked_for(self) -> float:
        """For how long CUDA has answered no query, as when another thread waits inside it. 0 if it answers."""
        self._ask(lambda driver: driver.is_idle(self._stream), _LOCKED_AFTER)
        seconds = self.queries.blocked_for
        return seconds if seconds >= _LOCKED_AFTER else 0.0

    def stood_for(self) -> float | None:
        """For how long the training's stream has been busy without getting past a marker that this puts into it.

        None if it is idle. A loop of short waits looks like one long wait from the CPU's side, but not from here.
        """
        return self._ask(self._follow_marker, _LOCKED_AFTER)

    def have_been_reached(self, events: Sequence[int]) -> list[bool] | None:
        return self._ask(lambda driver: [driver.has_reached(each) for each in events], _LOCKED_AFTER)

    @property
    def _stream(self) -> int:
        ordinal, stream = self._stepped_on
        return stream if ordinal == self._ordinal else 0

    def _ask(self, query: Callable[[Driver], T], patience: float) -> T | None:
        if self.has_failed or self._has_no_driver or not uses_gpu():
            return None
        return self.queries.ask(lambda: self._captures.outside_of_any(lambda: self._run(query)), patience)

    def _run(self, query: Callable[[Driver], T]) -> T | None:
        try:
            self._driver = driver = self._driver or Driver()
            if self._ordinal is None:
                likeliest = int(os.environ.get("LOCAL_RANK", 0)), self._stepped_on[0]
                self._ordinal = next(filter(driver.enter, (*likeliest, *range(_MOST_GPUS))), None)
            return None if self._ordinal is None else query(driver)
        except DriverError:
            passed_over()
            self.has_failed = True
        except (OSError, AttributeError):  # another maker's GPU
            passed_over()
            self._has_no_driver = True
        return None

    def _follow_marker(self, driver: Driver) -> float | None:
        if self._marker is not None and self._marked_at is not None:
            if not driver.has_reached(self._marker):
                return now() - self._marked_at
            self._marked_at, self.advanced_at = None, now()
        if driver.is_idle(self._stream):
            return None
        self._marker = self._marker or driver.new_event()
        driver.record(self._marker, self._stream)
        self._marked_at = now()
        return 0.0
