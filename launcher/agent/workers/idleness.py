"""What counts as work. When in doubt it does, since `--progress-timeout` ends a job that shows none."""

from __future__ import annotations

import enum
from collections import deque
from typing import NamedTuple

from launcher.agent.workers.usage import Usage, total

_BUSY_CORE = 0.5
_SOME_CORE = 0.025
_MANY_BYTES = 4 << 20
_SOME_BYTES = 1024
_SOME_FLUSHED = 256 << 10
SHORT_SLEEP = 30.0
_INTERVALS_KEPT = 6
_INTERVALS_THAT_ADD_UP = 3


class Sign(enum.Enum):
    """How strongly a reading shows that a worker is at work."""

    NONE = 0
    FAINT = 1
    """It may be slow work, or a logger's or monitor's occasional turn."""
    CLEAR = 2


class Interval(NamedTuple):
    """What a worker did between two readings."""

    seconds: float
    waits: str = ""
    """How its training thread waits, as the probe has it."""
    thread: Usage = Usage()
    other_threads: Usage = Usage()
    children: Usage = Usage()
    received: int = 0
    """How often threads that it may be waiting for woke up from a transfer over the network."""
    events: int = 0
    """How often event loops and pools in other threads woke up, as a tracker's does now and then."""
    arrivals: int = 0
    """How often something came for a thread that waits in `selectors`: a request, or a monitor's question."""
    flushed: int = 0
    """By how much the host's unwritten data changed, if the thread is waiting for a disk."""


def sign_of(interval: Interval) -> Sign:
    waits = interval.waits
    thread = interval.thread
    others = interval.other_threads
    if waits == "device":  # a real driver spins there, so it could not be told from computing either
        return Sign.CLEAR
    events = interval.events + interval.arrivals
    if waits in ("peers", "peers-on-gpu", "lock"):
        thread = Usage()
        events = 0
    if waits == "peers-on-gpu":  # NCCL's threads spin too
        others = others._replace(cpu=0.0)
    if thread.bytes or interval.received or (thread.wakeups and waits not in ("polling", "sleep")):
        return Sign.CLEAR
    used = total([thread, others, interval.children])
    cores = used.cpu / interval.seconds
    rate = used.bytes / interval.seconds
    if cores >= _BUSY_CORE or rate >= _MANY_BYTES:
        return Sign.CLEAR
    is_faint = cores >= _SOME_CORE or rate >= _SOME_BYTES or events or interval.flushed >= _SOME_FLUSHED
    return Sign.FAINT if is_faint else Sign.NONE


def is_a_short_pause(idle: float, sleep_left: float | None) -> bool:
    """Whether the thread is in one sleep that will soon end by itself, and so does not hang."""
    return sleep_left is not None and idle + sleep_left <= SHORT_SLEEP


class IdleClock:
    """A faint sign only holds it, and several in a short time set it back like a clear one."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._recent: deque[Sign] = deque(maxlen=_INTERVALS_KEPT)

    def add(self, sign: Sign, seconds: float) -> None:
        self._recent.append(sign)
        if sign is Sign.NONE:
            self.seconds += seconds
        elif sign is Sign.CLEAR or self._recent.count(Sign.FAINT) >= _INTERVALS_THAT_ADD_UP:
            self.seconds = 0.0
