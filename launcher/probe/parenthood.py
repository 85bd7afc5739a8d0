"""Telling the agent what only a rank's parent knows: that it is ending the rank, and which signal killed one.

Under `launch watch` that parent is another launcher. Without this, the peers that it kills after a crash could not be
told from the rank that crashed. And while the ranks have time to save, the agent can keep the parent waiting.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import os
import posix
from _socket import AF_UNIX, socket
from _thread import get_native_id
from marshal import dumps
from os import F_OK, WIFSIGNALED, WTERMSIG, access, getpid
from time import CLOCK_MONOTONIC, clock_gettime

from .debuglog import passed_over
from .hooks import StandIn, hide_this_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The agent's answers. `GO` follows a `WAIT` when the ranks have ended, and `SKIP` drops a signal.
GO = b"g"
WAIT = b"w"
SKIP = b"s"

_ENDING_SIGNALS = (_signal.SIGTERM, _signal.SIGKILL, _signal.SIGINT, _signal.SIGHUP, _signal.SIGQUIT)
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)
_PATIENCE = 1.0
_LONGEST_GRACE = 3600.0


def stopping_flag(path: str) -> str:
    """The file that exists while the agent is stopping the command."""
    return f"{path}-stopping"


def watch(path: str) -> None:
    os.kill = _Kill(os.kill, path)
    os.killpg = _Kill(os.killpg, path)
    os.waitpid = _Waitpid(os.waitpid, path)
    # That is their home, and where pickle looks them up.
    posix.kill, posix.killpg, posix.waitpid = os.kill, os.killpg, os.waitpid


class _Kill(StandIn):
    """Replaces `os.kill` or `os.killpg`, and asks the agent before a signal that ends a process."""

    def __init__(self, builtin: Any, path: str) -> None:
        super().__init__(builtin)
        self._path = path

    def __call__(self, /, *args: Any) -> None:
        try:
            if len(args) != 2 or self._ask(*args) != SKIP:
                self.__wrapped__(*args)
        except BaseException as error:
            hide_this_frame(error)
            raise

    def _ask(self, target: Any, signum: Any) -> bytes:
        try:
            if signum not in _ENDING_SIGNALS or target == getpid():
                return GO
            now = clock_gettime(CLOCK_MONOTONIC)
            return _tell(self._path, {"child": abs(int(target)), "signum": int(signum), "signalled_at": now})
        except Exception:
            passed_over()
            return GO


class _Waitpid(StandIn):
    """Replaces `os.waitpid`. It reports each child that a signal has killed, and during a stop each that has ended."""

    def __init__(self, builtin: Any, path: str) -> None:
        super().__init__(builtin)
        self._path = path

    def __call__(self, /, *args: Any) -> Any:
        try:
            pid, status = self.__wrapped__(*args)
            # `Popen.__del__` may call it while Python shuts down, and has cleared this module.
            if pid and _tell is not None:
                self._report(pid, status)
        except BaseException as error:
            error.__traceback__ = None  # a signal's handler may have raised it further in
            raise
        return pid, status

    def _report(self, pid: int, status: int) -> None:
        news: dict[str, float] = {"child": pid, "is_main_thread": get_native_id() == getpid()}
        if WIFSIGNALED(status):
            news["code"] = -WTERMSIG(status)
        if "code" in news or access(stopping_flag(self._path), F_OK):
            _tell(self._path, news)


def _tell(path: str, news: dict[str, float]) -> bytes:
    """Returns the agent's last answer."""
    data = dumps(("hello", {"role": "parent", "pid": getpid(), **news}), 4)
    try:
        connection = socket(AF_UNIX)
        try:
            connection.settimeout(_PATIENCE)
            connection.connect(path)
            connection.sendall(len(data).to_bytes(4, "big") + data, _NO_SIGPIPE)
            answer = connection.recv(1)
            if answer == WAIT:
                connection.settimeout(_LONGEST_GRACE)
                return connection.recv(1)
            return answer
        finally:
            connection.close()
    except OSError:
        passed_over()
        return GO
