"""The stacks of other processes: from py-spy, or else from our own reader, and remembered between looks."""

from __future__ import annotations

import threading
import time
from typing import Literal, NamedTuple

from launcher.agent.inspect import peek, tasks
from launcher.agent.inspect.pyspy import PySpy, Thread, Unreadable
from launcher.agent.processes import procs
from launcher.common.reports import Frame
from launcher.probe import frames

How = Literal["recent", "fresh", "native"]

_LEAST_PATIENCE = 0.2
_KEPT_WHILE_MOVING = 3.0
_KEPT_WHILE_ASLEEP = 30.0
# Where a child of multiprocessing begins. What lies further out is its parent's, or Python's own.
_BEGINNINGS = (("/multiprocessing/process.py", "_bootstrap"), ("/multiprocessing/spawn.py", "_main"))


class Reading(NamedTuple):
    """The threads of one process, and what went wrong in reading them, if anything."""

    threads: list[Thread]
    """The main thread first. None at all for a process that is no Python."""
    problem: str = ""
    """Why py-spy did not read it. The main thread may have been read nevertheless."""

    @property
    def stack(self) -> list[Frame]:
        if self.threads:
            return self.threads[0].stack
        return []


class _Remembered(NamedTuple):
    """An earlier reading, with what is needed to tell whether it is still good."""

    reading: Reading
    time: float
    switches: str


class StackReader:
    """Reads the stacks of other processes, and reuses a recent reading where it can."""

    def __init__(self, spy: PySpy) -> None:
        self._spy = spy
        self._remembered: dict[tuple[int, float | None], _Remembered] = {}
        self._under_way: set[tuple[int, How]] = set()

    def read(self, pid: int, deadline: float, how: How) -> Reading:
        """Gives up at the deadline, and reads on for the next look: py-spy or Python may lie on a dead server."""
        answer: list[Reading] = []

        def work() -> None:
            try:
                if how == "recent":
                    answer.append(self._recall(pid))
                else:
                    answer.append(self._read(pid, how == "native"))
            finally:
                self._under_way.discard((pid, how))

        if (pid, how) not in self._under_way:
            self._under_way.add((pid, how))
            thread = threading.Thread(target=work, daemon=True)
            thread.start()
            thread.join(max(_LEAST_PATIENCE, deadline - time.monotonic()))
        if answer:
            return answer[0]
        return Reading([], "py-spy has not answered in time")

    def _read(self, pid: int, native: bool) -> Reading:
        if not tasks.is_python(pid):
            return Reading([])
        try:
            threads = self._dump(pid, native)
            problem = ""
        except Unreadable as error:
            threads, problem = [Thread(pid, "", peek.read_main_stack(pid) or [])], str(error)
        # py-spy lists the oldest thread last, and before Python 3.11 it does not know their numbers.
        threads.reverse()
        threads.sort(key=lambda thread: thread.tid != pid)
        threads[:1] = [main._replace(tid=pid) for main in threads[:1]]
        return Reading([each._replace(stack=_own_part(each.stack, native)) for each in threads], problem)

    def _recall(self, pid: int) -> Reading:
        """Cheap when asked every second: a process that has not run since is not read again."""
        key = (pid, procs.start_time(pid))
        now = time.monotonic()
        switches = tasks.switches(pid)
        if known := self._remembered.get(key):
            is_still = switches and switches == known.switches and known.reading.stack
            kept_for = _KEPT_WHILE_ASLEEP if is_still else _KEPT_WHILE_MOVING
            if now - known.time < kept_for:
                return known.reading
        reading = self._read(pid, native=False)
        if not self._spy.is_wanted:
            kept = {k: v for k, v in self._remembered.copy().items() if now - v.time < _KEPT_WHILE_ASLEEP}
            self._remembered = {**kept, key: _Remembered(reading, now, switches)}
        return reading

    def _dump(self, pid: int, native: bool) -> list[Thread]:
        try:
            return self._spy.dump(pid, native)
        except Unreadable:
            if native or tasks.switches(pid):
                raise
        return self._spy.dump(pid, native)  # the stack of a running process can change under the reader


def _own_part(stack: list[Frame], native: bool) -> list[Frame]:
    for index, (file, _, function, _) in enumerate(stack):
        if any(file.endswith(end) and function == name for end, name in _BEGINNINGS):
            stack = stack[: index + 1]
            break
    if native:
        return stack
    return frames.shortened(stack)
