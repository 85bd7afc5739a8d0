"""Keeping Python's garbage collector, and so the script's finalizers, out of the probe's threads.

A collection runs in whichever thread makes it due. Some objects must be finalized in their own thread: Tk aborts the
process otherwise. So while a thread of ours runs, the collector's thresholds are out of reach. The collection that is
due then falls to the script, at its next allocation.
"""

from __future__ import annotations

import sys
from _thread import get_ident
from gc import get_threshold, set_threshold
from itertools import repeat, starmap
from os import register_at_fork

from .hooks import StandIn, hide_this_frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_OUT_OF_REACH = 2**31 - 1
# Their objects end the process if another thread finalizes them.
_GUI_TOOLKITS = ("_tkinter", "PyQt5", "PyQt6", "PySide2", "PySide6", "wx", "gi")

_holders: set[int] = set()
"""The threads for whose sake the collector is held back."""
_thresholds: dict[bool, tuple[int, ...]] = {True: (_OUT_OF_REACH,) * 3}
"""By whether it is held back. The others are the script's."""
# Each `next` sets the thresholds that fit `_holders`, and no other thread can come in between.
_APPLY = starmap(set_threshold, map(_thresholds.__getitem__, map(bool, repeat(_holders))))


class _GetThreshold(StandIn):
    """Replaces `gc.get_threshold`. It returns the script's thresholds, even while the collector is held back."""

    def __call__(self) -> tuple[int, ...]:
        return _thresholds[False]


class _SetThreshold(StandIn):
    """Replaces `gc.set_threshold`. While the collector is held back, the new thresholds are kept for later."""

    def __call__(self, /, *wanted: int) -> None:
        steps: list[Iterator[Any]] = [
            starmap(set_threshold, [_thresholds[False], wanted]),
            map(_thresholds.__setitem__, [False], iter(get_threshold, None)),
            _APPLY,
        ]
        try:
            # The script's values are set, changed, read back and replaced again, with no other thread in between.
            list(map(next, [steps[0], *steps]))
        except BaseException as error:
            next(_APPLY)
            hide_this_frame(error)
            raise


def start() -> None:
    _thresholds[False] = get_threshold()
    register_at_fork(after_in_child=_after_fork)


def watch(gc: Any) -> None:
    """The script sees and sets thresholds of its own, whatever the collector's are at that moment."""
    gc.get_threshold, gc.set_threshold = _GetThreshold(get_threshold), _SetThreshold(set_threshold)


def hold_back() -> None:
    _holders.add(get_ident())
    next(_APPLY)


def release() -> None:
    _holders.discard(get_ident())
    next(_APPLY)


def released_during(wait: Callable[[Any], Any], argument: object) -> Any:
    """Calls a built-in that blocks, and lets the script collect meanwhile. None of our bytecode runs in that time."""
    thread = [get_ident()]
    steps = [map(_holders.discard, thread), _APPLY, map(wait, [argument]), map(_holders.add, thread), _APPLY]
    return list(map(next, steps))[2]


def forbids_polling() -> bool:
    """Whether the one list that `poll` makes as it returns is too great a risk.

    Up to Python 3.11 it can start a collection, if one is due at that very allocation.
    """
    return sys.version_info < (3, 12) and not sys.modules.keys().isdisjoint(_GUI_TOOLKITS)


def _after_fork() -> None:
    _holders.clear()
    next(_APPLY)
