"""Letting py-spy read a worker under Yama's ptrace scope 1, where otherwise only ancestors may.

py-spy is the agent's child, so the worker names the agent as its tracer, which covers the agent's descendants.
"""

from __future__ import annotations

import sys
from os import O_RDONLY, close, getsid, read, register_at_fork
from os import open as open_file

from .debuglog import passed_over

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_SCOPE = "/proc/sys/kernel/yama/ptrace_scope"
_PR_SET_PTRACER = 0x59616D61

_is_needed = False
_permit: Callable[[], object] | None = None


def prepare() -> None:
    global _is_needed
    _is_needed = _read(_SCOPE).strip() == b"1"
    if _is_needed:  # a fork does not inherit the permission
        register_at_fork(after_in_child=lambda: _permit and _permit())


def allow_agent() -> None:
    """Does so once, and only after the script has imported ctypes for itself, as torch does."""
    global _permit
    if not _is_needed or _permit or "ctypes" not in sys.modules:
        return
    try:
        ctypes = sys.modules["ctypes"]
        # The agent starts each worker, or its wrapper, in a session of its own.
        agent = int(_read(f"/proc/{getsid(0)}/stat").rpartition(b")")[2].split()[1])
        prctl = ctypes.pythonapi["prctl"]
        arguments = [ctypes.c_ulong(each) for each in (_PR_SET_PTRACER, agent, 0, 0, 0)]
        if agent > 1:
            _permit = lambda: prctl(*arguments)  # noqa: E731
            _permit()
    except Exception:
        passed_over()  # ctypes is only half imported, or is the user's own module


def _read(path: str) -> bytes:
    try:
        file = open_file(path, O_RDONLY)
        try:
            return read(file, 512)
        finally:
            close(file)
    except OSError:
        passed_over()
        return b""
