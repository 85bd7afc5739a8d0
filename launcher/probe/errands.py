"""Having one of the script's threads do something that only it can do, wherever it is in its code."""

from __future__ import annotations

import sys
from _thread import _local, get_native_id
from os import getpid

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ever_pending: set[Errand] = set()
"""They are kept for good, since the interpreter has only their addresses. There is at most one for each profile."""


class Errand:
    """Made, and closed, in the thread that is to run `action`. Any thread may `request` it.

    The main thread is reached through the interpreter's pending calls, which cost nothing until then. Another thread
    is reached through a profile function, and also runs the action when it ends.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._is_requested = False
        self._is_main = get_native_id() == getpid()
        self._ending = _local()
        if self._is_main:
            ctypes = sys.modules["ctypes"]
            prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
            self._add_pending_call = prototype(("Py_AddPendingCall", ctypes.pythonapi))
            # Unlike a callback of ctypes, this one passes on what a signal's handler raises meanwhile.
            self._ask_for_truth = ctypes.cast(ctypes.pythonapi["PyObject_IsTrue"], ctypes.c_void_p)
        else:
            self._ending.witness = _AtThreadEnd(action)
            if sys.getprofile() is None:
                sys.setprofile(self._on_event)

    def request(self) -> None:
        """The thread will run the action when it next runs any Python."""
        if self._is_requested:
            return
        self._is_requested = True
        if self._is_main:
            _ever_pending.add(self)
            self._is_requested = self._add_pending_call(self._ask_for_truth, id(self)) == 0

    def close(self) -> None:
        self._action = lambda: None
        if witness := getattr(self._ending, "witness", None):
            witness.action = self._action
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def __bool__(self) -> bool:
        """The pending call. False tells the interpreter that it has succeeded."""
        self._on_event()
        return False

    def _on_event(self, *_: Any) -> None:
        if self._is_requested:
            self._is_requested = False
            self._action()


class _AtThreadEnd:
    """Python drops a thread's local data in that thread, as it ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def __del__(self) -> None:
        self.action()
