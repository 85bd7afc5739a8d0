"""Waiting on the event loop: within a time limit, and for the next time that something happens."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_TIME_TO_UNWIND = 1.0


async def within(seconds: float | None, work: Awaitable[T]) -> T:
    """Returns the result of `work`, or cancels it after `seconds` and raises `asyncio.TimeoutError`.

    It replaces `asyncio.wait_for`, which before Python 3.12 ignores a cancellation that comes as the work finishes.
    """
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=seconds)
    except asyncio.CancelledError:
        await _cancel(task)
        raise
    if not task.done():
        await _cancel(task)
        raise asyncio.TimeoutError
    return task.result()


async def _cancel(task: asyncio.Future[T]) -> None:
    """Cancels the task and lets it unwind, since the caller may next close a socket that the task is reading."""
    task.add_done_callback(_discard_outcome)
    if task.cancel():
        await asyncio.wait([task], timeout=_TIME_TO_UNWIND)


def _discard_outcome(task: asyncio.Future[T]) -> None:
    if not task.cancelled():
        task.exception()  # or else asyncio reports that nobody has retrieved it


class Wakeup:
    """Wakes those who wait for the next time that something happens.

    Unlike an `asyncio.Event` it is never left set, and it can be waited for along with other futures.
    """

    def __init__(self) -> None:
        self._future: asyncio.Future[None] | None = None

    def next(self) -> asyncio.Future[None]:
        """Done at the next `wake`. It is shared, so wait with `asyncio.wait`, which cancels nothing."""
        if self._future is None:
            self._future = asyncio.get_running_loop().create_future()
        return self._future

    def wake(self) -> None:
        if self._future:
            self._future.set_result(None)
            self._future = None
