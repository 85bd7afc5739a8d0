"""How silence is measured and how long a kill may take, in the same way on both sides."""

from __future__ import annotations

import time
from collections.abc import Callable

BEAT_INTERVAL = 0.5
TEARDOWN_MARGIN = 4.0  # for news to travel among cut-off hosts, and for SIGKILL to take effect
KILL_WAIT = 5.0  # after SIGKILL; a process that is still there is stuck in the kernel
GPU_KILL_WAIT = 60.0  # a killed GPU worker stays until the driver has released its pinned memory
_LONGEST_STEP = 1.0


# Unlike Linux's monotonic clock, macOS's goes on while the machine sleeps.
_COUNTS_SLEEP = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def real_time() -> float:
    """Seconds on a clock that cannot be set, and that goes on while the machine sleeps."""
    return time.clock_gettime(_COUNTS_SLEEP)


class RunningClock:
    """Seconds for which this process has been able to listen. It must be read at least once a second.

    Time spent suspended, asleep or swapped out does not count, or whoever wakes up would find everyone else
    silent.
    """

    def __init__(self, real: Callable[[], float] = real_time) -> None:
        self.real = real
        self.skipped = 0.0
        """The seconds that did not count."""
        self._last = real()
        self._elapsed = 0.0

    def now(self) -> float:
        current = self.real()
        step, self._last = current - self._last, current
        self._elapsed += min(step, _LONGEST_STEP)
        self.skipped += max(0.0, step - _LONGEST_STEP)
        return self._elapsed


def kill_wait(uses_gpus: bool) -> float:
    """How long a job's processes may stay after SIGKILL before they count as survivors."""
    if uses_gpus:
        return GPU_KILL_WAIT
    return KILL_WAIT


def silence_limit(peer_timeout: float) -> float:
    """An outage just short of the timeout is preceded by a gap between beats and followed by a redial."""
    return peer_timeout + 3 * BEAT_INTERVAL


def hearing_window(peer_timeout: float) -> float:
    """For how long after its last answer the other side still counts as being heard."""
    return max(4 * BEAT_INTERVAL, min(5.0, peer_timeout))
