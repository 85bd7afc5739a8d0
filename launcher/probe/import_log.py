"""For `--standby`: the libraries that the script imports, in order, with the variables that it sets in between."""

from __future__ import annotations

import os
import sys

from .debuglog import passed_over
from .frames import is_users
from .system import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_QUIET = 0.5
_MOST_PENDING = 50_000


class ImportLog:
    """A finder that finds nothing. Its steps are `["env", changes]`, `["import", name, file]` and `["own", name]`."""

    def __init__(self) -> None:
        self._pending: list[str | dict[str, str | None]] = []
        self._variables = _raw_variables().copy()
        self._latest = now()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # A standby runs sitecustomize as it starts, like any Python.
        if name == "sitecustomize" or len(self._pending) > _MOST_PENDING:
            return
        if _raw_variables() != self._variables:
            before, self._variables = self._variables, _raw_variables().copy()
            changed = [
                key for key in {*before, *self._variables} if before.get(key) != self._variables.get(key)
            ]
            self._pending.append({name: os.environ.get(name) for name in map(os.fsdecode, changed)})
        self._pending.append(name)
        self._latest = now()

    def take(self) -> list[list[Any]]:
        """The new steps, once the script has paused in its imports."""
        if now() < self._latest + _QUIET:
            return []
        pending, self._pending = self._pending, []
        # A library may ask whether a module exists long before anything imports it.
        last = {each: place for place, each in enumerate(pending) if isinstance(each, str)}
        steps: list[list[Any]] = []
        for place, each in enumerate(pending):
            if not isinstance(each, str):
                steps.append(["env", each])
            elif last[each] == place and (file := file_of(each)):
                steps.append(["own", each] if is_users(file) else ["import", each, file])
        return steps


def file_of(name: str) -> str | None:
    """That of a loaded module, read without waking a lazy one."""
    try:
        file = object.__getattribute__(sys.modules[name], "__dict__").get("__file__")
    except (KeyError, AttributeError):
        passed_over()
        return None
    return file if isinstance(file, str) and os.path.isabs(file) else None


def _raw_variables() -> dict[bytes, bytes]:
    """Decoding them for each of some thousand imports would be felt."""
    return getattr(os.environ, "_data", {})
