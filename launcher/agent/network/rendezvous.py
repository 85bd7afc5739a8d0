"""Where workers meet: the port for torch's store, and the key-value server that Horovod's Gloo expects."""

from __future__ import annotations

import asyncio
import contextlib
import resource
import socket
from collections import defaultdict
from collections.abc import AsyncIterator

from launcher.agent.network.interfaces import bind_everywhere, plain_address
from launcher.common import debuglog
from launcher.common.waiting import Wakeup, within
from launcher.protocol import Reserve, Reserved

_MAX_VALUE_BYTES = 8 << 20
_MAX_STORE_BYTES = 256 << 20
_ENTRY_OVERHEAD = 400  # a tuple, two strings, a bytes object, and their share of a table
_MAX_HEAD_BYTES = 16 << 10
_SMALL_BODY_BYTES = 16 << 10
_MAX_BYTES_IN_TRANSIT = 32 << 20
_MOST_CONNECTIONS = 256
_BACKLOG = 65535  # the kernel lowers it to net.core.somaxconn
_ACCEPT_PAUSE = 0.1
_TRANSFER_TIMEOUT = 10.0
_CONNECTION_TIMEOUT = 60.0  # includes the wait for room
_STATUS = {200: "OK", 400: "Bad Request", 404: "Not Found", 413: "Payload Too Large"}


class KeyValueStore:
    """Horovod's keys and values, in bounded memory."""

    def __init__(self, scope_sizes: dict[str, int]) -> None:
        self._scope_sizes = scope_sizes
        # One table for all scopes: a table keeps its size when keys go, so many could outgrow the cap.
        self._values: dict[tuple[str, str], bytes] = {}
        # Hashes of names, so that the plan alone decides the size, and a full store can still be emptied.
        self._finished: dict[str, set[int]] = defaultdict(set)
        self._bytes = 0

    def handle(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        """Carries out one request, and returns the answer's status and body."""
        scope, _, key = path.removeprefix("/").partition("/")
        if not key:
            return 400, b""
        name = scope, key
        value = self._values.get(name)
        if method == "GET":
            if value is None:
                return 404, b""
            return 200, value
        if method == "PUT":
            growth = _cost(name, body) - _cost(name, value)
            if self._bytes + growth > _MAX_STORE_BYTES:
                return 413, b""
            self._values[name] = body
            self._bytes += growth
        elif method == "DELETE" and scope in self._scope_sizes:
            # Each member says so when it is connected. Then the scope is emptied, for a later hvd.init().
            self._finished[scope].add(hash(key))
            if len(self._finished[scope]) >= self._scope_sizes[scope]:
                del self._finished[scope]
                for each in [each for each in self._values if each[0] == scope]:
                    self._delete(each)
        elif method == "DELETE":
            self._delete(name)
        else:
            return 400, b""
        return 200, b""

    def _delete(self, name: tuple[str, str]) -> None:
        self._bytes -= _cost(name, self._values.pop(name, None))


def _cost(name: tuple[str, str], value: bytes | None) -> int:
    if value is None:
        return 0
    return _ENTRY_OVERHEAD + sum(map(len, name)) + len(value)


class RendezvousServer:
    """Serves few callers at a time. The others wait in the kernel's backlog, where they cost the agent nothing."""

    def __init__(self) -> None:
        self._master: socket.socket | None = None
        self._listener: socket.socket | None = None
        self._store = KeyValueStore({})
        self._allowed: set[str] = set()
        self._serving: set[asyncio.Future[None]] = set()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if descriptors == resource.RLIM_INFINITY:
            share = _MOST_CONNECTIONS
        else:
            share = descriptors // 4
        self._most_connections = min(_MOST_CONNECTIONS, share)
        self._bytes_in_transit = 0
        self._room_freed = Wakeup()

    async def reserve(self, request: Reserve) -> Reserved:
        """The store's port is held bound but not listening: rank 0 can listen on it, and no one is given it."""
        earlier = self._master
        try:
            self._master = bind_everywhere(request.master_port)
        except OSError as error:
            return Reserved(0, 0, error.strerror or str(error))
        if earlier:
            earlier.close()  # only now, so that a restart gets a fresh port
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        if request.allowed:
            listener = bind_everywhere(0)
        else:
            listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        self._listener = listener
        self._store = KeyValueStore(request.scopes)
        self._allowed = {"127.0.0.1", "::1", *request.allowed}
        self._resume_accepting()
        return Reserved(self._master.getsockname()[1], listener.getsockname()[1], "")

    def _resume_accepting(self) -> None:
        if self._listener:
            asyncio.get_running_loop().add_reader(self._listener, self._accept, self._listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        for _ in range(_MOST_CONNECTIONS):  # strangers take no place, and must not hold up the loop either
            if len(self._serving) >= self._most_connections:
                loop.remove_reader(listener)
                return
            try:
                connection, address = listener.accept()
            except BlockingIOError:
                return
            except OSError:  # most likely out of descriptors
                debuglog.passed_over()
                loop.remove_reader(listener)
                loop.call_later(_ACCEPT_PAUSE, self._resume_accepting)
                return
            if plain_address(address[0]) in self._allowed:
                connection.setblocking(False)
                task = asyncio.ensure_future(self._serve(connection))
                self._serving.add(task)
                task.add_done_callback(self._served)
            else:
                connection.close()

    def _served(self, task: asyncio.Future[None]) -> None:
        was_full = len(self._serving) >= self._most_connections
        self._serving.remove(task)
        if was_full:
            self._resume_accepting()

    async def _serve(self, connection: socket.socket) -> None:
        with connection, debuglog.suppress(OSError, ValueError, EOFError, asyncio.TimeoutError):
            await within(_CONNECTION_TIMEOUT, self._answer(connection))

    async def _answer(self, connection: socket.socket) -> None:
        head, start = await within(_TRANSFER_TIMEOUT, _read_head(connection))
        method, path, length = _parse_head(head)
        if length > _MAX_VALUE_BYTES:
            return await _send(connection, 413, b"")
        # Only the size is kept during the wait for room: a value that is replaced meanwhile must be freed.
        answer_length = 0
        if method == "GET":
            answer_length = len(self._store.handle(method, path, b"")[1])
        async with self._room_for(length + answer_length):
            body = start[:length]
            if len(body) < length:
                body = await within(_TRANSFER_TIMEOUT, _read_body(connection, start, length))
            status, answer = self._store.handle(method, path, body)
            if len(answer) > max(answer_length, _SMALL_BODY_BYTES):
                raise ValueError("the value is too large")  # Horovod tries again
            await _send(connection, status, answer)

    @contextlib.asynccontextmanager
    async def _room_for(self, size: int) -> AsyncIterator[None]:
        """Waits until this many more bytes may be in transit. Small bodies never wait."""
        size = size if size > _SMALL_BODY_BYTES else 0
        while self._bytes_in_transit + size > _MAX_BYTES_IN_TRANSIT:
            await asyncio.wait([self._room_freed.next()])
        self._bytes_in_transit += size
        try:
            yield
        finally:
            self._bytes_in_transit -= size
            if size:
                self._room_freed.wake()


async def _read_head(connection: socket.socket) -> tuple[bytes, bytes]:
    """Returns a request's head, and what has come of its body."""
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) >= _MAX_HEAD_BYTES:
            raise ValueError("the request's head is too long")
        data += await _receive(connection, _MAX_HEAD_BYTES - len(data))
    head, _, start = data.partition(b"\r\n\r\n")
    return head, start


def _parse_head(head: bytes) -> tuple[str, str, int]:
    """Returns the method, the path and the body's length."""
    first, *headers = head.decode("latin-1").split("\r\n")
    method, path, _ = first.split(" ", 2)
    length = sum(
        int(line.partition(":")[2]) for line in headers if line.lower().startswith("content-length:")
    )
    if length < 0:
        raise ValueError("the request's length is negative")
    return method, path, length


async def _read_body(connection: socket.socket, start: bytes, length: int) -> bytes:
    body = bytearray(start)
    while len(body) < length:
        body += await _receive(connection, min(length - len(body), 1 << 18))
        await asyncio.sleep(0)  # a fast sender would otherwise keep the loop to itself
    return bytes(body)


async def _receive(connection: socket.socket, most: int) -> bytes:
    if data := await asyncio.get_running_loop().sock_recv(connection, most):
        return data
    raise EOFError


async def _send(connection: socket.socket, status: int, body: bytes) -> None:
    head = f"HTTP/1.0 {status} {_STATUS[status]}\r\nContent-Length: {len(body)}\r\n\r\n"
    sending = asyncio.get_running_loop().sock_sendall(connection, head.encode() + body)
    await within(_TRANSFER_TIMEOUT, sending)
