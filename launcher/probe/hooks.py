"""Acting when a library is imported, and wrapping its functions without showing in tracebacks."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any


class AfterImport:
    """A finder that finds nothing itself."""

    def __init__(self, callbacks: dict[str, Callable[[Any], None]]) -> None:
        self._callbacks = callbacks
        for name in [name for name in callbacks if name in sys.modules]:
            self._fire(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._callbacks:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        # Only a loader that serves this one module may be touched.
        if spec and getattr(spec.loader, "name", None) == name:
            wrap(spec.loader, "exec_module", after=lambda *_: self._fire(name))
        return spec

    def _fire(self, name: str) -> None:
        try:  # noqa: SIM105
            self._callbacks.pop(name)(sys.modules[name])
        except Exception:
            pass  # a version whose private parts differ costs a diagnosis, not the job


def wrap(owner: Any, name: str, after: Callable[[Any, tuple[Any, ...]], None]) -> None:
    """`after` gets the result and the positional arguments, and cannot fail the call."""
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        try:  # noqa: SIM105
            after(result, args)
        except Exception:
            pass
        return result

    wrapper.__name__, wrapper.__doc__ = name, original.__doc__
    setattr(owner, name, wrapper)


def hide_this_frame(error: BaseException) -> None:
    """Takes effect from Python 3.11 on, where a bare `raise` keeps the exception's own traceback."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
