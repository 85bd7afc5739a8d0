"""Making a process that was started ahead of time look like the worker that it becomes."""

from __future__ import annotations

import atexit
import ctypes
import gc
import io
import os
import struct
import sys
from collections.abc import Iterable

from .debuglog import suppress

_PR_SET_MM = 35
_PR_SET_MM_MAP = 14


def expect_pipes() -> None:
    """Replaces stdout and stderr with streams that are ready to have a pipe put beneath them.

    A stream remembers for good that it could seek in /dev/null, and its `reconfigure` would then fail.
    """
    reader, writer = os.pipe()
    for fd, name in ((1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        original = os.dup(fd)
        os.dup2(writer, fd)
        raw = io.FileIO(fd, "wb", closefd=False)
        raw.name = f"<{name}>"
        stream = io.TextIOWrapper(raw, old.encoding, old.errors, "\n", old.line_buffering, write_through=True)
        vars(stream)["mode"] = "w"
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
        os.dup2(original, fd)
        os.close(original)
    os.close(reader)
    os.close(writer)


def freeze_until_exit() -> None:
    """Keeps the garbage collector off all that exists now, for as long as the script runs.

    That includes the script's globals. Left frozen, they would never be freed, nor a file among them flushed.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)


def take_outputs(fds: list[int]) -> None:
    for target, fd in enumerate(fds, 1):
        os.dup2(fd, target)
        os.close(fd)


def take_command(argv: list[str], args: list[str], env: dict[str, str]) -> None:
    """`argv` is the whole command line, and `args` the script's part of it."""
    sys.argv[1:] = args
    if sys.version_info >= (3, 10):
        sys.orig_argv[:] = argv
    with suppress(OSError):
        return _show_in_proc(argv, env)
    _fill_in_blanks(env)


def tell_user(words: str) -> None:
    with suppress(OSError):
        os.write(2, os.fsencode(f"launch: {words}\n"))


def _show_in_proc(argv: list[str], env: dict[str, str]) -> None:
    """Sets /proc/PID/cmdline and environ, which `ps` and psutil read. Not every kernel allows it."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    command = _in_c_memory(libc, argv)
    environment = _in_c_memory(libc, (f"{name}={value}" for name, value in env.items()))
    with open("/proc/self/stat", "rb") as file:
        stat = dict(enumerate(file.read().rpartition(b")")[2].split(), 3))  # numbered as in proc(5)
    code_and_data = [int(stat[field]) for field in (26, 27, 45, 46, 47)]
    heap_end = libc.sbrk(ctypes.c_long(0))
    stack = int(stat[28])
    # A `struct prctl_mm_map`, whose last three fields leave the auxiliary vector and the program as they are.
    layout = struct.pack("12QIi", *code_and_data, heap_end, stack, *command, *environment, 0, 0, -1)
    size = ctypes.c_ulong(len(layout))
    if libc.prctl(_PR_SET_MM, ctypes.c_ulong(_PR_SET_MM_MAP), layout, size, ctypes.c_ulong(0)):
        raise OSError(ctypes.get_errno(), "prctl")


def _in_c_memory(libc: ctypes.CDLL, words: Iterable[str]) -> tuple[int, int]:
    """The start and the end of a copy that is never freed."""
    data = b"".join(os.fsencode(word) + b"\0" for word in words)
    start: int = libc.malloc(ctypes.c_size_t(len(data)))
    ctypes.memmove(start, data, len(data))
    return start, start + len(data)


def _fill_in_blanks(env: dict[str, str]) -> None:
    """Writes what `launch cleanup` needs into the environment that the process started with, which has room for it."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    for name in ("LAUNCH_RANK", "LAUNCH_GPU"):
        if address := getenv(name.encode()):
            room = len(ctypes.string_at(address))
            ctypes.memmove(address, env.get(name, "").encode().ljust(room), room)
