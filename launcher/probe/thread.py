"""Starting the probe's thread so that signals, profilers and `os.fork()` behave as if it were not there."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _warnings
import os
import sys
from _signal import pthread_sigmask
from _thread import allocate_lock, get_ident, start_new_thread
from os import stat

from . import collector
from .debuglog import own_threads, passed_over
from .system import now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    A = TypeVar("A")
    R = TypeVar("R")

_FORK_TIME = 2.0
_PATIENCE = 5.0
# Blocked, these would end the process before faulthandler could say where.
_FAULTS = {_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL}
_BLOCKED = _signal.valid_signals() - _FAULTS


def start_hidden(run: Callable[[], None]) -> None:
    # The thread inherits this mask. A signal delivered to it would not wake the main thread.
    mask = pthread_sigmask(_signal.SIG_BLOCK, ())
    try:
        pthread_sigmask(_signal.SIG_BLOCK, _BLOCKED)
        start_new_thread(_unprofiled, (lambda: _as_our_own(run),))
    finally:
        pthread_sigmask(_signal.SIG_SETMASK, mask)


def call_undisturbed(function: Callable[[A], R], argument: A) -> R | None:
    """Calls it in a thread of its own, where no signal's handler runs. None if it fails or takes too long."""
    arguments, done = [argument], allocate_lock()
    results: list[R] = []

    def run() -> None:
        try:
            results.append(function(arguments.pop()))  # so this thread is not the last to hold it
        except Exception:
            passed_over()
        finally:
            done.release()

    done.acquire()
    try:
        collector.hold_back()  # the new thread allocates before it can do this for itself
        start_hidden(run)
        done.acquire(timeout=_PATIENCE)
    except RuntimeError:  # no more threads can be started
        passed_over()
        return function(argument)
    finally:
        collector.release()
    return results[0] if results else None


def _as_our_own(run: Callable[[], None]) -> None:
    own_threads.add(get_ident())
    collector.hold_back()
    try:
        run()
    finally:
        own_threads.discard(get_ident())
        collector.release()


def _unprofiled(run: Callable[[], None]) -> None:
    """From Python 3.12 on, cProfile takes every thread's calls for one stack, except those inside a profile hook."""
    if sys.version_info < (3, 12):
        return run()

    def hook(*_: object) -> None:
        sys.setprofile(None)
        run()

    sys.setprofile(hook)  # called when this function returns


class ForkWarning:
    """From Python 3.12 on, `os.fork()` warns of other threads. It is filtered out while ours is the only one."""

    def __init__(self) -> None:
        self._added: list[tuple[float, list[Any], object]] = []
        if sys.version_info >= (3, 12) and sys.platform == "linux":
            os.register_at_fork(before=self._filter, after_in_child=lambda: self.restore(0))

    def restore(self, age: float = _FORK_TIME) -> None:
        """Takes the filters out again. The warning comes after the last hook of a fork, so no hook can."""
        while self._added and now() - self._added[0][0] >= age:
            _, filters, ours = self._added.pop(0)
            if ours in filters:
                filters.remove(ours)

    def _filter(self) -> None:
        try:
            threads = stat("/proc/self/task").st_nlink - 2
            ours = ("ignore", None, DeprecationWarning, None, sys._getframe(1).f_lineno)
        except (OSError, ValueError):
            passed_over()
            return
        if threads == 2:
            filters = sys.modules.get("warnings", _warnings).filters
            filters.insert(0, ours)
            self._added.append((now(), filters, ours))
