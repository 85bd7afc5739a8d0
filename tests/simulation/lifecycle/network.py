"""Connections as TCP has them: held up by an outage, cut anywhere by a reset, and split at random."""

import asyncio
from collections import Counter, deque

from launcher.transport.stream import Stream


class End:
    """One end of a connection, with the interface of `Pipe`."""

    backlog = 0

    def __init__(self, network, place, loop):
        self.network, self.place, self.loop = network, place, loop
        self.closed = self.has_exited = False
        self.on_data = lambda data: None
        self.other = None
        self.on_the_way = deque()

    def write(self, data):
        if not self.closed and data:
            self._send(data)

    def finish(self, data):
        self.write(data)
        self.close()

    def close(self):
        if not self.closed:
            self.closed = True
            self._send(b"")

    def _send(self, data):
        if len(data) > 1 and self.network.rng.random() < 0.1:
            cut = self.network.rng.randrange(1, len(data))
            self.on_the_way.append(data[:cut])
            data = data[cut:]
        self.on_the_way.append(data)
        self.network.kernel.call_later(0.004, self.deliver)

    def deliver(self):
        while self.on_the_way and self.network.reaches(self.place, self.other.place):
            self.other.loop.call_soon(self.other.receive, self.on_the_way.popleft())

    def receive(self, data):
        if not self.closed:
            self.closed = not data
            self.on_data(data)


class SimulatedStream(Stream):
    def __init__(self, end):
        self.stderr, self._early, self.pipe = b"", [], end
        end.on_data = self._early.append

    async def ended(self):
        for _ in range(100):
            if self.pipe.closed:
                return
            await asyncio.sleep(0.05)

    def abort(self, agent_started=True):
        self.pipe.close()


class Network:
    def __init__(self, kernel, rng):
        self.kernel, self.rng = kernel, rng
        self.ends = []
        self._cuts = Counter()

    def reaches(self, one, other):
        return not (self._cuts[one] or self._cuts[other] or self._cuts[frozenset((one, other))])

    def cut(self, what, seconds):
        """`what` is a place, or a frozenset of two."""
        self._cuts[what] += 1
        if seconds is not None:
            self.kernel.call_later(seconds, self.mend, what)

    def mend(self, what):
        self._cuts[what] -= 1
        for end in self.ends:  # TCP takes its time to try again
            self.kernel.call_later(self.rng.choice([0.01, 0.01, 2.0]), end.deliver)

    def connect(self, here, loop, there):
        ours, theirs = End(self, here, loop), End(self, there, self.kernel)
        ours.other, theirs.other = theirs, ours
        self.ends = [end for end in self.ends if end.on_the_way or not end.closed] + [ours, theirs]
        return ours, theirs

    def reset(self, end):
        """Whatever is on its way is lost, but for the start of it."""
        for each in (end, end.other):
            kept = [each.on_the_way[0][: self.rng.randrange(30)]] if each.on_the_way else []
            each.on_the_way = deque([*filter(None, kept), b""])
            each.write = lambda data: None
            self.kernel.call_soon(each.deliver)
