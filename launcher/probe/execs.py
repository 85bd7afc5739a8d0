"""Following a worker through `os.exec*` and `os._exit`, which leave without running any exit handler."""

from __future__ import annotations

import os
import posix
from os import getpid

from .hooks import StandIn, hide_this_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

_SITE = os.path.join(os.path.dirname(__spec__.origin), "site")  # type: ignore[type-var, arg-type]


class _Exec(StandIn):
    """Puts into the new program's environment what starts a probe, as the agent did for this one."""

    def __init__(self, builtin: Any, variables: Mapping[str, str]) -> None:
        super().__init__(builtin)
        self._variables, self._pid, self._execve = variables, getpid(), os.execve

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        takes_env = self.__wrapped__ is self._execve
        try:
            if getpid() == self._pid and not kwargs and len(args) == 2 + takes_env:
                env = args[2] if takes_env else os.environ
                if "LAUNCH_RANK" in env:
                    path = os.pathsep.join(filter(None, [_SITE, env.get("PYTHONPATH")]))
                    self._execve(args[0], args[1], {**env, **self._variables, "PYTHONPATH": path})
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise


def pass_probe_on(variables: Mapping[str, str]) -> None:
    """All other `os.exec*` functions call these two."""
    os.execv, os.execve = _Exec(os.execv, variables), _Exec(os.execve, variables)
    os.supports_fd.add(os.execve)
    # That is their home, and where pickle looks them up.
    posix.execv, posix.execve = os.execv, os.execve


def watch_bare_exit(before_exit: Callable[..., None]) -> None:
    os._exit = posix._exit = StandIn(os._exit, before_exit)
