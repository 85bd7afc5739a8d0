"""Telling the agent what only a rank's parent knows: that it is ending the rank, and which signal killed one.

Under `launch watch` that parent is another launcher. Without this, the peers that it kills after a crash could not be
told from the rank that crashed.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import posix
from _socket import AF_UNIX, socket
from marshal import dumps
from os import WIFSIGNALED, WTERMSIG, getpid
from time import CLOCK_MONOTONIC, clock_gettime

from .debuglog import passed_over
from .hooks import StandIn, hide_this_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ENDING_SIGNALS = (_signal.SIGTERM, _signal.SIGKILL, _signal.SIGINT, _signal.SIGHUP, _signal.SIGQUIT)
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_PATIENCE = 0.2


def watch(path: str) -> None:
    def before_signalling(target: int, signum: int) -> None:
        if signum in _ENDING_SIGNALS and target != getpid():
            _tell(path, {"child": abs(target), "signalled_at": clock_gettime(CLOCK_MONOTONIC)})

    os.kill = StandIn(os.kill, before_signalling)
    os.killpg = StandIn(os.killpg, before_signalling)
    os.waitpid = _Waitpid(os.waitpid, path)
    # That is their home, and where pickle looks them up.
    posix.kill, posix.killpg, posix.waitpid = os.kill, os.killpg, os.waitpid


class _Waitpid(StandIn):
    """Replaces `os.waitpid`, and reports each child that a signal has killed."""

    def __init__(self, builtin: Any, path: str) -> None:
        super().__init__(builtin)
        self._path = path

    # `Popen.__del__` may call it while Python shuts down and clears this module, so it relies on no global.
    def __call__(self, /, *args: Any, _was_killed: Any = WIFSIGNALED, _hide: Any = hide_this_frame) -> Any:
        try:
            pid, status = self.__wrapped__(*args)
        except BaseException as error:
            _hide(error)
            raise
        if pid and _was_killed(status) and _tell is not None:
            _tell(self._path, {"child": pid, "code": -WTERMSIG(status)})
        return pid, status


def _tell(path: str, news: dict[str, float]) -> None:
    data = dumps(("hello", {"role": "parent", "pid": getpid(), **news}), 4)
    try:
        connection = socket(AF_UNIX)
        try:
            connection.settimeout(_PATIENCE)
            connection.connect(path)
            connection.sendall(len(data).to_bytes(4, "big") + data, _NO_SIGPIPE)
        finally:
            connection.close()
    except OSError:
        passed_over()
