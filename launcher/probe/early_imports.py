"""Checks, in a worker that was a standby, that the script comes to each import as the standby had assumed."""

from __future__ import annotations

import builtins
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import import_log, random_state, variables
from .hooks import StandIn
from .libraries import READ_UNSEEN, is_listed, library_of
from .sources import holds_any

if TYPE_CHECKING:
    from .import_log import Step


class EarlyImport:
    """An import statement of the script's that a standby has carried out."""

    def __init__(self, step: Step) -> None:
        self.steps = [step]
        """The statement's own, and then the parts that its libraries went on to load when they were used."""
        self.variables_seen = dict(os.environ)
        self.variables_read: set[str] = set()
        self.read_by_parts: dict[str, str | None] = {}
        self.variables_set: variables.Changes = {}
        self.folders_added: list[str] = []
        self.random_state: random_state.State = ()
        """What it left, if it drew any numbers."""
        self.looked_for: set[str] = set()
        self.libraries: set[str] = set()
        """The listed ones that this statement was the first to load."""

    def first_difference(self) -> str | None:
        """What would make this import go otherwise, if it were done now."""
        for name in variables.changes(self.variables_seen, os.environ):
            if name in self.variables_read or name in self.read_by_parts or name.startswith(READ_UNSEEN):
                return f"the variable {name}"
        for folder in {each for each in sys.path if type(each) is str}.symmetric_difference(
            self.steps[0]["path"]
        ):
            if holds_any(folder, self.looked_for):
                return "sys.path"
        for name in self.looked_for:
            if name in sys.modules and sys.modules[name] is None:
                return f"sys.modules[{name!r}]"
        if self.random_state and random_state.was_seeded(self.random_state):
            return "the seed of random"
        return None

    def take_effect(self) -> None:
        variables.apply(self.variables_set)
        sys.path += self.folders_added
        import_log.pending.extend(self.steps)


class EarlyImports:
    """`on_difference` gets the reason why the standby's work is of no use after all."""

    def __init__(self, done: list[EarlyImport], on_difference: Callable[[str], None]) -> None:
        self._ahead = done
        self._on_difference = on_difference
        self._read_by_parts: dict[str, str | None] = {}
        self._surroundings = import_log.Surroundings()
        self._import = builtins.__import__
        self._watching_import = StandIn(self._import, self._before_import)

    def watch(self) -> None:
        if any(each.read_by_parts for each in self._ahead):
            variables.watch(self._before_setting)
        builtins.__import__ = self._watching_import
        self._come_to(sum(each.steps[0]["importer"] is None for each in self._ahead))

    def _before_import(
        self, name: str, scope: Any = None, _: Any = None, __: Any = (), level: int = 0
    ) -> None:
        if level or not (self._ahead and is_listed(name)):
            return
        library = library_of(name)
        importer = import_log.importer_of(sys._getframe())
        count = 0
        for number, early in enumerate(self._ahead, 1):
            step = early.steps[0]
            is_its_line = importer == tuple(step["importer"] or ()) and library == library_of(step["module"])
            if is_its_line or library in early.libraries:
                count = number
        self._come_to(count)

    def _come_to(self, count: int) -> None:
        reached, self._ahead = self._ahead[:count], self._ahead[count:]
        for early in reached:
            step = early.steps[0]
            if step["importer"] and (difference := self._surroundings.change() or early.first_difference()):
                self._on_difference(
                    f"{difference} has changed since {step['module']} was imported in advance"
                )
            early.take_effect()
            self._read_by_parts |= early.read_by_parts
        if not self._ahead and builtins.__import__ is self._watching_import:
            builtins.__import__ = self._import

    def _before_setting(self, name: str, value: str | None) -> None:
        if self._read_by_parts.get(name, value) != value:
            del self._read_by_parts[name]
            self._on_difference(f"the variable {name} has changed since a library read it in advance")
