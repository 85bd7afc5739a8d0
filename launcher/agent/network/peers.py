"""The agents' own connections: reachability tests before the start, and heartbeats among neighbours after it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable

from launcher.agent.network.interfaces import bind_everywhere, plain_address
from launcher.agent.network.mesh import RUNNING, Mesh
from launcher.common import debuglog
from launcher.common.timing import BEAT_INTERVAL, RunningClock
from launcher.common.waiting import within
from launcher.protocol import Reach, Reached

_LINE_LIMIT = 32 << 10
# Callers that have not shown a token yet. A real one does so at once, so the oldest makes room for the newest.
_MOST_STRANGERS = 256
_ACCEPTED_AT_ONCE = 16
_DIAL_TIMEOUT = 5.0
_WAIT_FOR_SLOWER_ADDRESSES = 0.25
_FAILURES = (OSError, ValueError, LookupError, TypeError, asyncio.TimeoutError)


class Peers:
    """Listens for other agents and dials them, to test addresses and to carry heartbeats."""

    def __init__(self, agent: int, test_token: str, clock: RunningClock, on_news: Callable[[], None]) -> None:
        self._agent = agent
        self._test_token = test_token
        self._clock = clock
        self._on_news = on_news
        self._mesh = Mesh()
        self._lines: dict[int, asyncio.StreamWriter] = {}
        self._answered: dict[int, float] = {}
        self._strangers: dict[asyncio.StreamWriter, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self) -> int:
        listener = bind_everywhere(0)
        await asyncio.start_server(self._answer, sock=listener, limit=_LINE_LIMIT, backlog=_ACCEPTED_AT_ONCE)
        listener.listen(4096)  # the rest wait in the kernel, where they cost no descriptor
        return int(listener.getsockname()[1])

    async def reach(self, request: Reach) -> Reached:
        sources: set[str] = set()
        results = await asyncio.gather(*(self._test(*t, request.patient, sources) for t in request.targets))
        return Reached([(t[0], result) for t, result in zip(request.targets, results)], sorted(sources))

    def beat(self, mesh: Mesh) -> None:
        """Sends each neighbour its news, and dials those that do not answer."""
        if mesh is not self._mesh:
            for task in self._tasks:
                task.cancel()
            self._mesh = mesh
            self._lines = {}
            self._answered = {}
        now = self._clock.now()
        for host, neighbour in mesh.neighbours.items():
            # Of two neighbours the lower one calls, and the other only when it has news or hears nothing.
            if host < mesh.host and neighbour.knows == mesh.state and now - neighbour.heard < 1:
                continue
            if host in self._lines and now - self._answered[host] < 2 * BEAT_INTERVAL:
                self._lines[host].write(self._news(host))
            elif neighbour.state == RUNNING:
                # After an outage TCP may wait for many seconds before it tries again, so dial afresh.
                task = asyncio.ensure_future(self._call(host, neighbour.address, neighbour.port))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    def _news(self, to: int) -> bytes:
        return json.dumps(self._mesh.news_for(to, self._clock.now())).encode() + b"\n"

    def _take_news(self, line: bytes) -> int:
        host = self._mesh.take(json.loads(line), self._clock.now())
        if self._mesh.ending:
            self._on_news()
        return host

    async def _call(self, host: int, address: str, port: int) -> None:
        with debuglog.suppress(*_FAILURES):
            dial = asyncio.open_connection(address, port, limit=_LINE_LIMIT)
            reader, writer = await within(_DIAL_TIMEOUT, dial)
            try:
                writer.write(self._news(host))
                line = await within(_DIAL_TIMEOUT, reader.readline())
                self._answered[self._take_news(line)] = self._clock.now()
                if host in self._lines:
                    self._lines[host].transport.abort()
                self._lines[host] = writer
                while line := await reader.readline():
                    self._answered[self._take_news(line)] = self._clock.now()
            finally:
                if self._lines.get(host) is writer:
                    del self._lines[host]
                writer.transport.abort()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), debuglog.suppress(*_FAILURES):
            line = await self._first_line(reader, writer)
            first = json.loads(line)
            if (first["token"], first["to"]) == (self._test_token, self._agent):
                seen_as = plain_address(writer.get_extra_info("peername")[0])
                return writer.write(json.dumps({"you": seen_as}).encode() + b"\n")
            # Lines abandoned during an outage are never closed by the caller.
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            while line:
                writer.write(self._news(self._take_news(line)))
                line = await reader.readline()

    async def _first_line(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bytes:
        if len(self._strangers) >= _MOST_STRANGERS:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.transport.abort()
        self._strangers[writer] = None
        try:
            return await within(_DIAL_TIMEOUT, reader.readline())
        finally:
            self._strangers.pop(writer, None)

    async def _test(
        self, agent: int, port: int, addresses: list[str], patient: bool, sources: set[str]
    ) -> dict[str, str]:
        results = dict.fromkeys(addresses, "no answer")

        async def attempt(address: str) -> None:
            try:
                question = json.dumps({"token": self._test_token, "to": agent}).encode() + b"\n"
                sources.add(json.loads(await _exchange(address, port, question))["you"])
                results[address] = ""
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno else str(error)
                results[address] = reason.lower()
            except _FAILURES:
                debuglog.passed_over()
                results[address] = "another machine answers"

        pending = {asyncio.ensure_future(attempt(address)) for address in addresses}
        loop = asyncio.get_running_loop()
        timeout = _DIAL_TIMEOUT if patient else _DIAL_TIMEOUT / 2
        deadline = loop.time() + timeout
        while pending and loop.time() < deadline:
            _, pending = await asyncio.wait(
                pending, timeout=deadline - loop.time(), return_when="FIRST_COMPLETED"
            )
            if not patient and "" in results.values():
                deadline = min(deadline, loop.time() + _WAIT_FOR_SLOWER_ADDRESSES)
        for task in pending:
            task.cancel()
        return results


async def _exchange(address: str, port: int, question: bytes) -> bytes:
    """One line each way, on a bare socket: a stream costs more to set up, and each host makes many of these."""
    loop = asyncio.get_running_loop()
    answer = b""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as connection:
        connection.setblocking(False)
        await loop.sock_connect(connection, (address, port))
        await loop.sock_sendall(connection, question)
        while b"\n" not in answer and (data := await loop.sock_recv(connection, _LINE_LIMIT - len(answer))):
            answer += data
    return answer
