"""Keeping torch's backtraces about a lost store off the console, once rank 0 has finished and taken the store along.

A thread of NCCL's backend polls the store, and prints a C++ backtrace each time that fails. The first may come before
rank 0's exit is heard of. So they are held until it is known how rank 0 ended, and shown unless it ended well.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from launcher.common.backtraces import without_native_frames

NOTICE = (
    "rank 0 has finished, and its store with it. The other ranks' backtraces about that are only in the logs."
)

# A progress bar may stand before either, on the same line.
_STAMP = rb"(?:\[rank\d+\]:)?\[W[^\]\n]*\] "
_HEAD = re.compile(_STAMP + rb"\[c10d\] (?:send|recv)\w+ failed on SocketImpl\(")
_SUMMARY = re.compile(
    _STAMP + rb'\[PG [^\]\n]*\] (?:TCPStore check for dump key|Failed to check the "should dump" flag)'
)
_MAY_HOLD_ONE = re.compile(rb'failed on SocketImpl|TCPStore check for dump key|"should dump" flag')
_POLLING_THREAD = re.compile(rb"[Hh]eartbeatMonitor")
_HOLD = 10.0  # from the store's end to the exit, in which torch releases the GPU
_MOST_BYTES = 1 << 20


@dataclass
class _Held:
    """What is held back of one rank's stderr."""

    backtrace: bytes = b""
    """The one that is being read. Only its frames tell whether it is the polling thread's."""
    noise: bytes = b""
    until: float | None = None


class LostStoreFilter:
    """For one attempt. `has_ended_well` is about rank 0, and gives None for as long as that is not known."""

    def __init__(self, has_ended_well: Callable[[], bool | None], say: Callable[[str], None]) -> None:
        self._has_ended_well = has_ended_well
        self._say = say
        self._held: dict[int, _Held] = {}
        self._has_told = False

    def take(self, rank: int, lines: bytes) -> bytes:
        """Takes lines of the rank's stderr, and returns those to show now."""
        if rank not in self._held and not _MAY_HOLD_ONE.search(lines):
            return lines
        held = self._held.setdefault(rank, _Held())
        return b"".join(self._take_line(held, line) for line in lines.splitlines(keepends=True))

    def due(self, now: float) -> list[tuple[int, bytes]]:
        """The lines whose wait is over, with their ranks."""
        released = []
        for rank, held in list(self._held.items()):
            held.until = held.until or now + _HOLD
            is_overdue = now >= held.until
            lines = self._settle(held)
            if is_overdue or not (held.noise or held.backtrace):
                lines += self._release(rank)
            released.append((rank, lines))
        return released

    def finish(self) -> list[tuple[int, bytes]]:
        return [(rank, self._settle(held) + self._release(rank)) for rank, held in list(self._held.items())]

    def _take_line(self, held: _Held, line: bytes) -> bytes:
        if head := _HEAD.search(line):
            shown = self._end_backtrace(held) + _before(head)
            held.backtrace = line[head.start() :]
            return shown
        if summary := _SUMMARY.search(line):
            shown = self._end_backtrace(held) + _before(summary)
            held.noise += line[summary.start() :]
            return shown + self._settle(held)
        is_empty = not line.strip()
        if not held.backtrace or not (is_empty or _is_frame(line)):
            return line
        held.backtrace += line
        if is_empty or len(held.backtrace) > _MOST_BYTES:
            return self._end_backtrace(held)
        return b""

    def _end_backtrace(self, held: _Held) -> bytes:
        """One from a call of the script's own is shown, since that call has failed."""
        backtrace, held.backtrace = held.backtrace, b""
        if not _POLLING_THREAD.search(backtrace):
            return backtrace
        held.noise += backtrace
        return self._settle(held)

    def _settle(self, held: _Held) -> bytes:
        """Drops the noise or returns it, if it is known by now which is right."""
        has_ended_well = self._has_ended_well()
        if not held.noise or (has_ended_well is None and len(held.noise) <= _MOST_BYTES):
            return b""
        noise, held.noise, held.until = held.noise, b"", None
        if not has_ended_well:
            return noise
        if not self._has_told:
            self._has_told = True
            self._say(NOTICE)
        return b""

    def _release(self, rank: int) -> bytes:
        held = self._held.pop(rank)
        return held.noise + held.backtrace


def _is_frame(line: bytes) -> bool:
    return not without_native_frames(line.decode(errors="replace"))


def _before(match: re.Match[bytes]) -> bytes:
    text = match.string[: match.start()]
    if text.strip():
        return text + b"\n"
    return b""
