"""Wrapping and replacing a library's functions without the script being able to tell."""

from __future__ import annotations

from .debuglog import passed_over

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def wrap(
    owner: Any,
    name: str,
    after: Callable[[Any, tuple[Any, ...]], None] | None = None,
    before: Callable[[tuple[Any, ...]], None] | None = None,
) -> None:
    """`before` gets the positional arguments, and `after` the result too. Neither can fail the call."""
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if before:
            _attempt(before, args)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise
        if after:
            _attempt(after, result, args)
        return result

    wrapper.__name__, wrapper.__doc__ = name, original.__doc__
    wrapper.__dict__["__wrapped__"] = original
    setattr(owner, name, wrapper)


class StandIn:
    """Takes the place of a built-in function, and calls `before` with the arguments of each call.

    A Python function would not do: as a class's attribute it binds as a method, which a built-in never does.
    """

    def __init__(self, builtin: Any, before: Callable[..., None]) -> None:
        self.__wrapped__, self._before = builtin, before
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self, name, getattr(builtin, name))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        _attempt(self._before, *args)
        try:
            return self.__wrapped__(*args, **kwargs)
        except BaseException as error:
            hide_this_frame(error)
            raise

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


def hide_this_frame(error: BaseException) -> None:
    """Takes effect from Python 3.11 on, where a bare `raise` keeps the exception's own traceback."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def _attempt(hook: Callable[..., None], *args: Any) -> None:
    try:
        hook(*args)
    except Exception:
        passed_over()
