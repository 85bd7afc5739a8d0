"""How a worker ends: what it raised, or where it called `sys.exit`."""

from __future__ import annotations

import sys

from . import frames
from .hooks import hide_this_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def describe(error: BaseException) -> dict[str, Any]:
    import traceback

    raised_at = [frames.describe(*each) for each in traceback.walk_tb(error.__traceback__)]
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    try:
        message = str(error)
    except Exception:
        message = ""
    return {
        "message": f"{type(error).__name__}: {message[:2000]}".removesuffix(": "),
        "stack": frames.shortened(raised_at[::-1]),
        "traceback": text if len(text) < 16_000 else f"{text[:6000]}\n...\n{text[-10_000:]}",
    }


def being_handled(thread: int) -> dict[str, Any] | None:
    """The exception that is passing through the thread's `finally`, `except` or `__exit__`."""
    by_thread: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()  # from Python 3.10 on
    current = by_thread.get(thread)
    error = current[1] if isinstance(current, tuple) else current
    return describe(error) if isinstance(error, Exception) else None


class Ending:
    def __init__(self, on_uncaught: Callable[[dict[str, Any]], None]) -> None:
        self.raised: dict[str, Any] | None = None
        self.exit: dict[str, Any] | None = None
        print_error, real_exit = sys.excepthook, sys.exit

        def excepthook(kind: Any, error: BaseException, traceback: Any) -> None:
            try:
                self.raised = describe(error)
                # Libraries call this hook for errors that they survive. Then there are frames above ours.
                if not any(frame.f_code.co_name == "<module>" for frame in frames.outwards(sys._getframe())):
                    on_uncaught(self.raised)
            except Exception:
                pass
            print_error(kind, error, traceback)

        def exit(status: Any = None, /) -> Any:
            try:
                handled = sys.exc_info()[1]
                during = describe(handled) if isinstance(handled, Exception) else None
                self.exit = {"stack": frames.stack(sys._getframe()), "during": during}
            except Exception:
                pass
            try:
                real_exit(status)
            except SystemExit as error:
                hide_this_frame(error)
                raise

        exit.__doc__, exit.__module__, exit.__qualname__ = real_exit.__doc__, "sys", "exit"
        sys.excepthook, sys.exit = excepthook, exit

    def at_exit(self) -> None:
        """For a script that replaced `sys.excepthook` with one of its own."""
        error = getattr(sys, "last_value", None)
        if self.raised is None and self.exit is None and isinstance(error, BaseException):
            self.raised = describe(error)
