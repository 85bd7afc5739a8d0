"""What keeps a process alive after its script has ended."""

from __future__ import annotations

import sys

from . import frames, live

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.common.reports import Holder

    from .live import FrameCopy

_MOST_HOLDERS = 8


def is_over(main: FrameCopy | None) -> bool:
    """Whether the script has ended, given the main thread's frame."""
    # Our own frames count here: for `launcher.run`, the script is ours.
    stack = live.with_callers(main)
    return not stack or stack[-1].f_code.co_name not in ("<module>", "_run_module_as_main")


def holders(main_thread: int) -> list[Holder]:
    """The threads that Python is waiting for, or else the exit handler that it is running."""
    stacks = live.other_threads()
    main = stacks.get(main_thread)
    if main is None or not is_over(main):
        return []
    outermost = [*frames.outwards(main)][-1:]
    if outermost and outermost[0].f_globals.get("__name__") == "threading":
        alive = dict(sys.modules["threading"]._active)
        threads: list[Holder] = [
            {"kind": "thread", "name": str(thread.name), "stack": frames.stack(stacks[ident])}
            for ident, thread in alive.items()
            if ident != main_thread and ident in stacks and not thread.daemon
        ]
        return threads[:_MOST_HOLDERS]
    return [
        {"kind": "handler", "name": each.f_code.co_name, "stack": frames.stack(main)} for each in outermost
    ]
