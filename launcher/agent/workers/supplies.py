"""Polling how much memory and disk the workers have left."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from launcher.agent.devices.shortage import ShortageWatch, read_supplies
from launcher.agent.workers.group import WorkerGroup
from launcher.common.threads import in_thread
from launcher.protocol import Shortage

_FIRST_PAUSE = 2.0
_INTERVAL = 5.0


class SupplyPoll:
    """Reads the free memory and disk every few seconds, for the heartbeats, and reports each shortage."""

    def __init__(self, folder: str, group: WorkerGroup, report: Callable[[Shortage], None]) -> None:
        self._folder = folder
        self._group = group
        self._report = report
        self._polling: asyncio.Future[None] | None = None
        self._unsent: list[tuple[str, str, int, int]] = []

    def start(self) -> None:
        """Begins to poll, unless an earlier attempt has."""
        if self._polling is None:
            self._polling = asyncio.ensure_future(self._poll())

    def news(self) -> list[tuple[str, str, int, int]]:
        """The latest reading, if there has been one since the last call."""
        unsent = self._unsent
        self._unsent = []
        return unsent

    async def _poll(self) -> None:
        watch = ShortageWatch()
        await asyncio.sleep(_FIRST_PAUSE)
        while not self._group.running:
            await asyncio.sleep(_FIRST_PAUSE)
        while True:
            supplies = await in_thread(lambda: read_supplies(self._folder))
            self._unsent = list(supplies)
            for shortage in watch.news(supplies):
                self._report(shortage)
            await asyncio.sleep(_INTERVAL)
