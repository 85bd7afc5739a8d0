"""Reading the frames and exceptions of threads that run on meanwhile.

Up to Python 3.11, each of these readings can start a garbage collection while the interpreter holds a bare pointer
into the other thread's stack, or its lock on the list of threads. If a finalizer then lets go of the GIL, the worker
crashes or deadlocks. So the probe reads other threads only through this module.
"""

from __future__ import annotations

import gc
import sys
from _thread import get_ident
from itertools import accumulate, chain, compress, repeat, takewhile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

# Each of these iterators calls its function whenever it is asked for an item.
_IS_COLLECTING, _DISABLE, _ENABLE = (iter(each, ...) for each in (gc.isenabled, gc.disable, gc.enable))
_INNERMOST_FRAMES = iter(sys._current_frames, ...)
_EXCEPTIONS: Iterator[Any] = iter(getattr(sys, "_current_exceptions", dict), ...)  # from Python 3.10 on


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of each thread but this one."""
    threads: dict[int, FrameType] = _read(_INNERMOST_FRAMES)
    del threads[get_ident()]  # our own frame would hold all the others in a cycle
    return threads


def exception_in(thread: int) -> BaseException | None:
    """The exception that the thread is handling."""
    current = _read(_EXCEPTIONS).get(thread)
    return current[1] if isinstance(current, tuple) else current  # type: ignore[no-any-return]


def with_callers(frame: FrameType | None) -> list[FrameType]:
    """The frame and all those outside it, innermost first."""
    walk: Any = accumulate(repeat("f_back"), getattr, initial=frame)
    return _read(map(list, [takewhile(bool, walk)])) if frame else []


def caller(frame: FrameType) -> FrameType | None:
    return _read(map(getattr, [frame], ["f_back"]))  # type: ignore[no-any-return]


def variables(frame: FrameType) -> dict[str, Any]:
    """Its locals. Up to Python 3.12, reading them keeps them alive until the frame returns."""
    return _read(map(getattr, [frame], ["f_locals"]))  # type: ignore[no-any-return]


def _read(reading: Iterator[Any]) -> Any:
    """The next item of a built-in iterator, taken with the collector off.

    No bytecode runs between turning it off and on again. So no other thread does either, and the script can neither
    see the change nor have its own `gc.disable()` undone.
    """
    if sys.version_info >= (3, 12):
        return next(reading)
    results: list[Any] = []
    # `compress` lets the last step through if the first result is true.
    steps = chain((_IS_COLLECTING, _DISABLE, reading), compress([_ENABLE], results))
    try:
        results.extend(map(next, steps))
    except BaseException:
        if results and results[0]:
            next(_ENABLE)
        raise
    return results[2]
