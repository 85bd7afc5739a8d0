"""Environment variables: how they have changed, which of them an import reads, and who sets them later."""

from __future__ import annotations

import os
import sys

from .hooks import StandIn
from .libraries import OF_ONE_ATTEMPT, is_listed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    Changes = dict[str, str | None]
    """The new value of each variable, or None if it was removed."""

_OF_THE_PROBE = ("LAUNCH_PROBE", "LAUNCH_PROBE_ADDRESS")


def changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = {*before, *after}.difference(OF_ONE_ATTEMPT, _OF_THE_PROBE)
    return {name: after.get(name) for name in sorted(names) if before.get(name) != after.get(name)}


def apply(changed: Changes) -> None:
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def replace_all(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


class Reads:
    """Inside this context, `names` gathers the variables that Python code asks for by name."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._kind: Any = type(os.environ)
        self._get = self._kind.__getitem__

    def __enter__(self) -> Reads:
        def get(environ: Any, name: Any) -> Any:
            if sys._getframe(1).f_code.co_name not in ("__iter__", "copy"):  # these take them all
                self.names.add(os.fsdecode(name))
            return self._get(environ, name)

        self._kind.__getitem__ = get
        return self

    def __exit__(self, *_: object) -> None:
        self._kind.__getitem__ = self._get


def watch(on_change: Callable[[str, str | None], None]) -> None:
    """Calls back with the name and the value when the script sets or removes a variable. Libraries do not count."""

    def before(name: Any, value: Any = None) -> None:
        if not _is_called_by_a_library():
            on_change(os.fsdecode(name), value if value is None else os.fsdecode(value))

    os.putenv = StandIn(os.putenv, before)
    os.unsetenv = StandIn(os.unsetenv, before)


def _is_called_by_a_library() -> bool:
    frame: Any = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(f"{__package__}.") and module not in ("os", "collections.abc"):
            return is_listed(module)
        frame = frame.f_back
    return False
