"""The system call that a thread is in, and the descriptors, path or child that it is about."""

from __future__ import annotations

import os
import re
import struct
import sys
import time
from select import POLLIN, POLLOUT
from typing import NamedTuple

from launcher.agent import system
from launcher.common import debuglog

# How its arguments are read, what it does, and its numbers on x86-64 and in the kernel's generic table.
_CALLS = (
    ("fd", "read", (0, 17, 19, 45, 47, 217, 295), (61, 63, 65, 67, 69, 207, 212)),
    ("fd", "write", (1, 18, 20, 44, 46, 74, 75, 296), (64, 66, 68, 70, 82, 83, 206, 211)),
    ("fd", "use", (3, 5, 77), (46, 57, 80)),
    ("fd", "connect", (42,), (203,)),
    ("fd", "accept", (43, 288), (202, 242)),
    ("fd", "lock", (73,), (32,)),
    ("fcntl", "lock", (72,), (25,)),
    ("path", "open", (2,), ()),
    ("path", "use", (4, 6, 21, 82, 83, 87, 89, 137), (43,)),
    ("path-at", "open", (257, 437), (56, 437)),
    ("path-at", "use", (258, 262, 263, 264, 267, 269, 332, 439), (34, 35, 38, 48, 78, 79, 291, 439)),
    ("poll", "", (7, 271), (73,)),
    ("select", "", (23, 270), (72,)),
    ("epoll", "", (232, 281, 441), (22, 441)),
    ("restart", "", (219,), (128,)),
    ("wait4", "", (61,), (260,)),
    ("waitid", "", (247,), (95,)),
    ("sigsuspend", "", (130,), (133,)),
    ("nanosleep", "", (230,), (115,)),
)
_MACHINE = os.uname().machine
_BY_NUMBER = {
    number: (form, action)
    for form, action, x86, generic in _CALLS
    for number in {"x86_64": x86, "aarch64": generic, "riscv64": generic}.get(_MACHINE, ())
}
_WAITING_LOCK_COMMANDS = (7, 38)  # F_SETLKW and F_OFD_SETLKW
_AT_FDCWD = -100
_P_PID = _TIMER_ABSTIME = 1
_TIMESPEC = struct.Struct("qq")
_MOST_DESCRIPTORS = 64
_LONGEST_PATH = 4096
ANY_CHILD = -1


class Call(NamedTuple):
    """All fields are empty for a thread that runs, waits for a lock in memory, or may not be read."""

    descriptors: tuple[tuple[int, str], ...] = ()
    """Each with what is being done to it."""
    action: str = ""
    path: str = ""
    child: int | None = None
    awaits_signal: bool = False
    sleep_left: float | None = None
    """For a plain sleep, the most seconds that are left of it."""


def current(pid: int, tid: int) -> Call:
    task = f"/proc/{pid}/task/{tid}"
    line = system.read(f"{task}/syscall")
    try:
        number, *words = line.split()
        call = _decode(task, *_BY_NUMBER[int(number)], [int(word, 16) for word in words])
    except (OSError, ValueError, LookupError, OverflowError, struct.error):
        debuglog.passed_over()
        if system.read(f"{task}/wchan") == "do_wait":
            return Call(child=ANY_CHILD)
        return Call()
    # If it has moved on, the memory that was read may hold anything.
    if system.read(f"{task}/syscall") == line:
        return call
    return Call()


def _decode(task: str, form: str, action: str, arguments: list[int]) -> Call:
    first, second = map(_signed, arguments[:2])
    if form == "fd" or (form == "fcntl" and second in _WAITING_LOCK_COMMANDS):
        return Call(((first, action),))
    if form == "path":
        return Call(action=action, path=_path(task, _AT_FDCWD, arguments[0]))
    if form == "path-at":
        return Call(action=action, path=_path(task, first, arguments[1]))
    # A poll that a stop or a tracer has interrupted goes on under another number, with the same arguments.
    if form == "poll" or (form == "restart" and "poll" in system.read(f"{task}/wchan")):
        entries = struct.iter_unpack("ihh", _memory(task, arguments[0], 8 * min(second, _MOST_DESCRIPTORS)))
        return Call(tuple((fd, _direction(events)) for fd, events, _ in entries if fd >= 0))
    if form == "nanosleep":
        is_deadline = second & _TIMER_ABSTIME
        sleep_left = _seconds(task, arguments[2])
        if is_deadline:
            sleep_left -= time.clock_gettime(first)
        return Call(sleep_left=sleep_left)
    if form == "select" and first == 0 and arguments[4]:  # how Python before 3.11 sleeps
        return Call(sleep_left=_seconds(task, arguments[4]))
    if form == "select":
        return Call(
            (*_selected(task, first, arguments[1], "read"), *_selected(task, first, arguments[2], "write"))
        )
    if form == "epoll":
        watched = re.findall(r"tfd: +(\d+) events: +(\w+)", system.read(f"{task}/fdinfo/{first}"))
        return Call(
            tuple((int(fd), _direction(int(events, 16))) for fd, events in watched[:_MOST_DESCRIPTORS])
        )
    if form == "wait4":
        return Call(child=first if first > 0 else ANY_CHILD)
    if form == "waitid":
        return Call(child=second if first == _P_PID else ANY_CHILD)
    return Call(awaits_signal=form == "sigsuspend")


def _seconds(task: str, address: int) -> float:
    """The whole seconds of a timespec or a timeval."""
    return float(_TIMESPEC.unpack(_memory(task, address, _TIMESPEC.size))[0])


def _signed(argument: int) -> int:
    """A C int, from a register."""
    return (argument + (1 << 31)) % (1 << 32) - (1 << 31)


def _direction(events: int) -> str:
    return {POLLIN: "read", POLLOUT: "write"}.get(events & (POLLIN | POLLOUT), "wait")


def _selected(task: str, count: int, address: int, action: str) -> list[tuple[int, str]]:
    count = min(count, 1024) if address else 0
    bits = int.from_bytes(_memory(task, address, (count + 7) // 8), sys.byteorder)
    return [(fd, action) for fd in range(count) if bits >> fd & 1][:_MOST_DESCRIPTORS]


def _path(task: str, folder: int, address: int) -> str:
    path = os.fsdecode(_memory(task, address, _LONGEST_PATH).partition(b"\0")[0])
    if os.path.isabs(path):
        return path
    base = os.readlink(f"{task}/cwd" if folder == _AT_FDCWD else f"{task}/fd/{folder}")
    if path:
        return os.path.join(base, path.removeprefix("./"))
    return base


def _memory(task: str, address: int, size: int) -> bytes:
    with open(f"{task}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)
