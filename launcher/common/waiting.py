"""Waiting on the event loop: within a time limit, and for the next time that something happens."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Like `asyncio.wait_for`, which before Python 3.12 ignores a cancellation that comes as the work finishes."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise asyncio.TimeoutError
        return task.result()
    finally:
        task.cancel()


class Wakeup:
    """Unlike an `asyncio.Event` it is never left set, and it can be waited for along with other futures."""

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
