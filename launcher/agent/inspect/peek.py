"""Reads one Python stack from the memory of a process that runs the agent's own interpreter.

It works where py-spy does not: on a host of another architecture than the launcher's, with a cache from which
nothing may be run, and under Yama, which lets the agent read its descendants but not py-spy its siblings.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import os
import queue
import sys
import threading
from typing import Any, NamedTuple

from launcher.agent.inspect import tasks
from launcher.common import debuglog
from launcher.probe import frames

_LONGEST_STRING = 1 << 20
_MOST_THREADS = 256
_ASCII_HEADER, _UNICODE_HEADER = (48, 72) if sys.version_info < (3, 12) else (40, 56)


class Layout(NamedTuple):
    """Offsets into CPython's structures on 64-bit machines."""

    to_frame: tuple[int, ...]  # the pointers that lead from a thread's state to its frame
    previous: int
    code: int
    position: int
    first_line: int
    file: int
    name: int
    line_table: int
    instructions: int  # in the code object; 0 where `position` is an index and not a pointer


_LAYOUT = {
    (3, 9): Layout((24,), 24, 32, 104, 40, 104, 112, 120, 0),
    (3, 10): Layout((24,), 24, 32, 96, 40, 104, 112, 120, 0),
    (3, 11): Layout((56, 8), 48, 32, 56, 72, 112, 120, 136, 184),
    (3, 12): Layout((56, 0), 8, 0, 56, 68, 112, 120, 136, 192),
    (3, 13): Layout((72,), 8, 0, 56, 68, 112, 120, 136, 200),
}.get(sys.version_info[:2])
# From `_PyRuntime` to the newest interpreter, and from that to its newest thread.
_RUNTIME = {(3, 11): (40, 16), (3, 12): (40, 72), (3, 13): (632, 7344)}.get(sys.version_info[:2], (32, 8))


def read_stack(pid: int, thread_state: int) -> list[frames.Frame] | None:
    """For a worker on the same build of Python as ours."""
    stack = _read(pid, thread_state) if _layout_fits() else None
    return stack and frames.shortened(stack)


def read_main_stack(pid: int) -> list[frames.Frame] | None:
    """For a process that has not told us where its main thread's state is. The stack is not shortened."""
    if tasks.program(pid) != tasks.program(os.getpid()) or not _layout_fits():
        return None
    try:
        return _read(pid, _main_thread_state(pid))
    except (OSError, ValueError, OverflowError, StopIteration):
        debuglog.passed_over()
        return None


def _main_thread_state(pid: int) -> int:
    """`_PyRuntime` lies as far from the start of the interpreter's file in that process as in ours."""
    ours = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    file = [path for start, path in _mapped_files(os.getpid()) if start <= ours][-1]
    base, our_base = (
        next(at for at, path in _mapped_files(each) if path == file) for each in (pid, os.getpid())
    )
    to_interpreter, to_thread = _RUNTIME
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:

        def pointer(address: int) -> int:
            return int.from_bytes(os.pread(memory.fileno(), 8, address), sys.byteorder)

        thread = pointer(pointer(ours - our_base + base + to_interpreter) + to_thread)
        for _ in range(_MOST_THREADS):  # the oldest is the last of a list
            thread = pointer(thread + 8) or thread
    return thread


def _mapped_files(pid: int) -> list[tuple[int, str]]:
    with open(f"/proc/{pid}/maps", errors="replace") as maps:
        rows = [line.split(None, 5) for line in maps]
    return [(int(row[0].partition("-")[0], 16), row[5]) for row in rows if row[5:] and row[5][0] == "/"]


@functools.cache
def _layout_fits() -> bool:
    """Tried first on a thread of our own, which stands still meanwhile."""
    parked: queue.SimpleQueue[tuple[int, frames.Frame]] = queue.SimpleQueue()
    done: queue.SimpleQueue[None] = queue.SimpleQueue()

    def park() -> None:
        parked.put((frames.thread_state(ctypes), frames.describe(sys._getframe(1))))
        done.get()

    threading.Thread(target=park, daemon=True).start()
    state, caller = parked.get()
    try:
        return caller in (_read(os.getpid(), state) or [])
    finally:
        done.put(None)


def _read(pid: int, thread_state: int) -> list[frames.Frame] | None:
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return _LAYOUT and _Reader(memory.fileno(), _LAYOUT).stack(thread_state)
    except (OSError, ValueError, OverflowError, KeyError):
        debuglog.passed_over()
        return None


class _Reader:
    """Decodes CPython's frames in another process's memory."""

    def __init__(self, memory: int, layout: Layout) -> None:
        self._memory = memory
        self._layout = layout

    def stack(self, frame: int) -> list[frames.Frame]:
        for offset in self._layout.to_frame:
            frame = self._number(frame + offset)
        found = []
        for _ in range(500):
            if not frame:
                break
            # From 3.12 on, each call from C leaves a marker frame, which says so in its `owner` byte.
            if sys.version_info < (3, 12) or self._number(frame + 70, 1) != 3:
                found.append(self._frame(frame))
            frame = self._number(frame + self._layout.previous)
        return found

    def _frame(self, frame: int) -> frames.Frame:
        layout = self._layout
        code = self._number(frame + layout.code)
        file = self._text(self._number(code + layout.file))
        name = self._text(self._number(code + layout.name))
        if layout.instructions:
            offset = self._number(frame + layout.position) - code - layout.instructions
        else:
            bytes_per_unit = 1 if sys.version_info < (3, 10) else 2
            offset = self._number(frame + layout.position, 4) * bytes_per_unit
        table = self._number(code + layout.line_table)
        line = _line_at(
            self._bytes(table + 32, self._number(table + 16)),
            self._number(code + layout.first_line, 4),
            offset,
        )
        return file, line, name, frames.is_users(file)

    def _bytes(self, address: int, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_STRING:
            raise ValueError("not what it should be")
        return os.pread(self._memory, size, address)

    def _number(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self._bytes(address, size), sys.byteorder, signed=True)

    def _text(self, address: int) -> str:
        state = self._number(address + 32, 1)
        width = state >> 2 & 7
        is_ascii = state >> 6 & 1
        header = _ASCII_HEADER if is_ascii else _UNICODE_HEADER
        encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width]
        return self._bytes(address + header, width * self._number(address + 16)).decode(encoding, "replace")


def _line_at(table: bytes, first_line: int, offset: int) -> int:
    """Lets our own interpreter decode the table, by lending it a code object."""
    if not -2 <= offset <= _LONGEST_STRING:
        raise ValueError("not what it should be")
    fields: dict[str, Any] = {"co_lnotab" if sys.version_info < (3, 10) else "co_linetable": table}
    nothing = bytes([dis.opmap["NOP"], 0]) * (offset // 2 + 2)
    code = (lambda: None).__code__.replace(co_code=nothing, co_firstlineno=first_line, **fields)
    lines = [line for start, line in dis.findlinestarts(code) if start <= offset and line]
    if lines:
        return lines[-1]
    return first_line
