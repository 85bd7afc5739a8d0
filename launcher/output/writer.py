"""Writing that may block for ever (a terminal, a pipe, NFS), kept on a thread of its own."""

import asyncio
import threading
import time
from collections.abc import Callable

from launcher.common.spool import Record, Spool

_BATCH_BYTES = 1 << 18


class BackgroundWriter:
    """`write` gets records in order, and whether some were dropped before them because it fell behind."""

    def __init__(self, write: Callable[[list[Record], bool], None], limit: int) -> None:
        self.progressed = time.monotonic()
        self._write = write
        self._spool = Spool(limit)
        self._changed = threading.Condition()
        self._busy = False
        self._closed = False
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, key: int, data: bytes) -> None:
        with self._changed:
            self._spool.push(key, data)
            self._changed.notify()

    def skip_ahead(self) -> None:
        with self._changed:
            self._spool.skip_ahead()

    async def drain(self, patience: Callable[[], float], unread: Callable[[], int] = lambda: 0) -> bool:
        """Waits while the writing makes progress. Returns whether everything was written.

        `unread` tells how much waits at the destination; any change in it counts as progress.
        """
        began = time.monotonic()
        waiting = unread()
        while self._busy or self._spool:
            before, waiting = waiting, unread()
            if waiting != before:
                self.progressed = time.monotonic()
            if time.monotonic() - max(began, self.progressed) > patience():
                return False
            await asyncio.sleep(min(0.05, 0.001 + (time.monotonic() - began) / 4))
        return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy = bool(self._spool)
                self._changed.wait_for(lambda: self._spool or self._closed)
                if self._closed:
                    return
                self._busy = True
                batch = []
                size = 0
                while size < _BATCH_BYTES and (record := self._spool.pop()):
                    batch.append(record)
                    size += len(record[1])
                dropped = self._spool.take_dropped()
            self._write(batch, dropped)
            self.progressed = time.monotonic()
