"""Event loops that share one virtual clock. Each is a process, which can be frozen or killed by itself."""

import asyncio
import math


class Loop(asyncio.BaseEventLoop):
    def __init__(self, time, is_frozen=lambda: False):
        super().__init__()
        self._time, self.is_frozen = time, is_frozen
        self._selector = self
        self.set_exception_handler(lambda _, context: time.errors.append(context))
        time.loops.append(self)

    def time(self):
        return self._time.now

    def select(self, timeout):
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def due(self):
        if self.is_frozen():
            return math.inf
        return -math.inf if self._ready else self._scheduled[0].when() if self._scheduled else math.inf

    def turn(self):
        asyncio._set_running_loop(self)
        try:
            self._run_once()
        finally:
            asyncio._set_running_loop(None)

    def kill(self):
        if self in self._time.loops:
            self._time.loops.remove(self)
            self._time.killed.append(self)
            self.set_exception_handler(lambda *_: None)


class VirtualTime:
    def __init__(self):
        self.now = 1000.0
        self.loops, self.killed, self.errors = [], [], []

    def run(self, until, is_done):
        while not self.errors and not is_done():
            due, _, loop = min((loop.due(), n, loop) for n, loop in enumerate(self.loops))
            if due > until:
                return
            self.now = max(self.now, due)
            loop.turn()

    def close(self):
        """Unwinds every task, so that none is left to the garbage collector."""
        for loop in list(self.loops):
            loop.kill()
        for loop in self.killed:
            for _ in range(20):
                tasks = asyncio.all_tasks(loop)
                for task in tasks:
                    task.cancel()
                for _ in range(5 * bool(tasks)):
                    loop.turn()
            loop.close()
