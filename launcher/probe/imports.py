"""The probe's part in importing: noticing the script's imports, and keeping its own apart from them."""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from .debuglog import passed_over
from .hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_EXTERNAL = sys.modules["_frozen_importlib_external"]
_STDLIB = os.path.dirname(os.__file__)
_STDLIB_PATH = [entry for entry in sys.path if entry == _STDLIB or entry.endswith("/lib-dynload")]


class _Finder:
    """Answers the probe's own imports. For the script's it finds nothing itself."""

    def __init__(self) -> None:
        self.callbacks: dict[str, list[Callable[[Any], None]]] = {}
        self.imported_by_thread: dict[int, list[str]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (imported := self.imported_by_thread.get(get_ident())) is not None:
            if not name.startswith(__name__.partition(".")[0]):
                imported.append(name)
            return self._ask_the_others(name, path, target) if path else _find_in_standard_library(name)
        if name not in self.callbacks:
            return None
        spec = self._ask_the_others(name, path, target)
        # Only a loader that serves this one module may be touched.
        if spec and spec.origin == "built-in":
            spec.loader = _BuiltinLoader(spec.loader, lambda module: self.fire(name, module))  # type: ignore[assignment]
        elif spec and getattr(spec.loader, "name", None) == name:
            wrap(spec.loader, "exec_module", after=lambda *_: self._after_loading(name, spec.loader))
        return spec

    def _after_loading(self, name: str, loader: Any) -> None:
        del loader.exec_module  # the module keeps its loader, which may be pickled or compared
        self.fire(name, sys.modules.get(name))

    def fire(self, name: str, module: Any) -> None:
        # Each import of a built-in module makes a new one.
        take = self.callbacks.get if name in sys.builtin_module_names else self.callbacks.pop
        for callback in take(name, []):
            try:
                callback(module)
            except Exception:
                passed_over()  # a version whose private parts differ costs a diagnosis, not the job

    def _ask_the_others(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        return next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)


class _BuiltinLoader:
    """Stands in for the one loader that serves all built-in modules, until this module is loaded."""

    def __init__(self, loader: Any, callback: Callable[[Any], None]) -> None:
        self._loader = loader
        self._callback = callback
        self.create_module = loader.create_module

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


_finder = _Finder()
sys.meta_path.insert(0, _finder)


def after_import(callbacks: dict[str, Callable[[Any], None]]) -> None:
    """Calls each callback with its module, as soon as the script has imported that."""
    for name, callback in callbacks.items():
        _finder.callbacks.setdefault(name, []).append(callback)
    for name in [name for name in callbacks if name in sys.modules]:
        _finder.fire(name, sys.modules[name])


class PrivateImports:
    """Inside this context the thread imports from the standard library alone, and leaves nothing in sys.modules.

    So a `signal.py` of the user's is not run for our sake, and the script still gets it when it asks for it.
    With `leave`, modules stay unless the script has its own: it may be importing the same ones at that moment.
    """

    def __init__(self, leave: bool = False) -> None:
        self._leave = leave

    def __enter__(self) -> None:
        standard: Any = getattr(sys, "stdlib_module_names", ()) or [
            name.removesuffix(".py") for name in os.listdir(_STDLIB)
        ]
        self._theirs = {
            name: sys.modules.pop(name) for name in standard if name in sys.modules and _is_replaced(name)
        }
        _finder.imported_by_thread[get_ident()] = []

    def __exit__(self, *_: object) -> None:
        for name in _finder.imported_by_thread.pop(get_ident()):
            if not self._leave or _EXTERNAL.PathFinder.find_spec(name, _before_standard_library()):
                sys.modules.pop(name, None)
        sys.modules.update(self._theirs)


def _before_standard_library() -> list[str]:
    return sys.path[: sys.path.index(_STDLIB)] if _STDLIB in sys.path else sys.path


def _is_replaced(name: str) -> bool:
    """Whether the user's own module is loaded under this name of the standard library's."""
    file = getattr(sys.modules.get(name), "__file__", None)
    return isinstance(file, str) and not file.startswith((_STDLIB, *_STDLIB_PATH))


def _find_in_standard_library(name: str) -> ModuleSpec:
    core = sys.modules["_frozen_importlib"]
    spec: ModuleSpec | None = (
        core.BuiltinImporter.find_spec(name)
        or core.FrozenImporter.find_spec(name)
        or _EXTERNAL.PathFinder.find_spec(name, _STDLIB_PATH)
    )
    if spec is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    return spec
