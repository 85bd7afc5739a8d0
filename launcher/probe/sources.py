"""The files that a process has imported ahead of its script, and whether an import would still find the same."""

from __future__ import annotations

import os
import sys

from .debuglog import passed_over
from .import_log import file_of, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from typing import Any

_OF_INSTALLERS = (".dist-info", ".egg-link", ".pth")


class Sources:
    """Inside this context it is a finder, which notes each file just before Python loads it.

    `before_loading` gets the module's name and its file.
    """

    def __init__(self, before_loading: Callable[[str, str], None] | None = None) -> None:
        self.looked_for: set[str] = set()
        """Top-level modules, whether they were found or not."""
        self._before_loading = before_loading
        self._listings: dict[str, set[str]] = {}
        files = [sys.executable, *filter(None, map(file_of, list(sys.modules)))]
        self._stamps = {file: stamp_of(file) for file in files}

    def __enter__(self) -> None:
        for folder in sys.path:
            if folder not in self._listings:
                self._listings[folder] = _listing(folder)
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is None:
            self.looked_for.add(name)
        others = [
            each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        only_asks = sys._getframe(2).f_globals.get("__name__") == "importlib.util"
        if spec and spec.has_location and spec.origin and not only_asks:
            self._stamps.setdefault(spec.origin, stamp_of(spec.origin))
            if self._before_loading:
                self._before_loading(name, spec.origin)
        return spec

    def expect(self, stamps: dict[str, str]) -> None:
        """Adds files that another process has read."""
        self._stamps = stamps | self._stamps

    def first_change(self) -> str | None:
        """The path of a file that was edited or removed, or of a module or a package that was added."""
        for folder, before in self._listings.items():
            for entry in sorted(before ^ _listing(folder)):
                if entry.endswith(_OF_INSTALLERS) or _is_one_of(self.looked_for, folder, entry):
                    return os.path.join(folder, entry)
        return next((file for file, stamp in self._stamps.items() if stamp_of(file) != stamp), None)


def holds_any(folder: str, modules: Iterable[str]) -> bool:
    wanted = set(modules)
    return any(_is_one_of(wanted, folder, entry) for entry in _listing(folder))


def _is_one_of(modules: set[str], folder: str, entry: str) -> bool:
    """A job's outputs may have a module's name, as the folder `wandb` has."""
    if entry.partition(".")[0] not in modules:
        return False
    return entry.endswith((".py", ".so")) or os.path.exists(os.path.join(folder, entry, "__init__.py"))


def _listing(folder: str) -> set[str]:
    try:
        return set(os.listdir(folder or "."))
    except OSError:  # Python's own path has entries that do not exist
        passed_over()
        return set()
