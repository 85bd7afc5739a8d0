"""Asking CUDA's driver without ever waiting for it.

A query blocks while another thread holds the context's lock, and torch's own queries keep the GIL meanwhile. So the
probe asks through ctypes, which lets go of the GIL, and from a thread that has nothing else to do.
"""

from __future__ import annotations

import os
import sys
from _thread import allocate_lock, get_native_id

from .. import collector
from ..debuglog import passed_over
from ..system import now
from ..thread import start_hidden

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

_NOT_READY = 600
_EVENT_WITHOUT_TIMING = 2


class DriverError(Exception):
    """The device has failed, or the driver has refused the call."""


def _loaded_library() -> Any:
    """Raises OSError unless the script has loaded NVIDIA's driver."""
    return sys.modules["ctypes"].CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def cuda_version() -> int:
    """The newest CUDA that the driver supports, or 0 if the script has not loaded it. Any thread may ask."""
    ctypes = sys.modules["ctypes"]
    version = ctypes.c_int()
    try:
        # The call only returns a constant, so it needs no `cuInit` and never blocks.
        _loaded_library().cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        passed_over()
    return int(version.value)


class Driver:
    """The few calls that the probe makes. They may block, and belong in a `QueryThread`."""

    def __init__(self) -> None:
        """Raises OSError unless the script has loaded NVIDIA's driver."""
        self._ctypes = sys.modules["ctypes"]
        self._library = _loaded_library()

    def enter(self, ordinal: int) -> bool:
        """Makes that GPU this thread's, if the script uses it. Entering another would take memory there."""
        ctypes = self._ctypes
        device = ctypes.c_int()
        flags = ctypes.c_uint()
        is_active = ctypes.c_int()
        context = ctypes.c_void_p()
        if self._library.cuDeviceGet(ctypes.byref(device), ordinal):
            return False
        self._call("cuDevicePrimaryCtxGetState", device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
            self._call("cuCtxSetCurrent", context)
        return bool(is_active.value)

    def is_idle(self, stream: int) -> bool:
        return self._call("cuStreamQuery", self._ctypes.c_void_p(stream))

    def has_reached(self, event: int) -> bool:
        return self._call("cuEventQuery", self._ctypes.c_void_p(event))

    def new_event(self) -> int:
        event = self._ctypes.c_void_p()
        self._call("cuEventCreate", self._ctypes.byref(event), _EVENT_WITHOUT_TIMING)
        return int(event.value)

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", self._ctypes.c_void_p(event), self._ctypes.c_void_p(stream))

    def _call(self, name: str, *args: Any) -> bool:
        """False for a query whose work is not done yet."""
        result = getattr(self._library, name)(*args)
        if result not in (0, _NOT_READY):
            raise DriverError(f"{name} gave error {result}")
        return bool(result == 0)


class QueryThread:
    """Runs one query at a time for the probe's thread, which waits only briefly for the answer."""

    def __init__(self) -> None:
        self.native_id: int | None = None
        self._is_started = False
        self._query: Callable[[], Any] | None = None
        self._answer: Any = None
        self._asked_at = 0.0
        self._asked = allocate_lock()
        self._answered = allocate_lock()
        self._asked.acquire()

    @property
    def blocked_for(self) -> float:
        """The seconds for which the latest query has gone unanswered."""
        return now() - self._asked_at if self._answered.locked() else 0.0

    def ask(self, query: Callable[[], T], patience: float) -> T | None:
        """None if the query fails or takes longer, and at once while an earlier one is still blocked."""
        if not self._is_started:
            start_hidden(self._serve)
            self._is_started = True
        if not self._await_answer(max(0.0, self._asked_at + patience - now())):
            return None
        self._answered.acquire()
        self._query, self._answer, self._asked_at = query, None, now()
        self._asked.release()
        return self._answer if self._await_answer(patience) else None

    def _await_answer(self, timeout: float) -> bool:
        if has_come := self._answered.acquire(timeout=timeout):
            self._answered.release()
        return has_come

    def _serve(self) -> None:
        self.native_id = get_native_id()
        while collector.released_during(self._asked.acquire, True):
            try:
                self._answer = self._query() if self._query else None
            except Exception:
                passed_over()
            self._answered.release()
