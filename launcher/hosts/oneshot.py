"""Short connections to a host that need no job: one question, and its answer."""

import asyncio
import dataclasses
from collections.abc import Callable

from launcher import protocol as p
from launcher.common import debuglog
from launcher.common.timing import GPU_KILL_WAIT, KILL_WAIT
from launcher.transport.dialer import Dialer
from launcher.transport.stream import HostError, Stream

_QUERY_TIMEOUT = 60.0
_LONGEST_ANSWER = 512 << 20


@dataclasses.dataclass
class QueryReply:
    """What one agent, or the file that it left, answered to a query."""

    dialer: Dialer
    found: p.Found
    handover: bytes
    at: float
    """When it answered, on its host's clock."""
    frames: list[p.Frame] = dataclasses.field(default_factory=list)

    @property
    def history(self) -> list[p.Frame]:
        return [frame for frame in self.frames if isinstance(frame.message, p.HISTORY)]


async def dial(dialer: Dialer, python: str | None = None) -> Stream:
    """Starts our code on a host. Any interpreter will do, so the setup command runs only where there is none."""
    plain = dialer.startup._replace(any_python=True, workdir=None, setup=None, exports={})
    try:
        return await dialer.dial(plain._replace(python=python or plain.python))
    except HostError as error:
        if not (error.reached and dialer.startup.setup):
            raise
    return await dialer.dial()


async def exchange(stream: Stream, request: p.Message, timeout: float) -> p.Message:
    """Sends a request, and returns the next message. Whatever follows that is left in the stream."""
    return (await _collect(stream, request, timeout, lambda _: True))[0].message


async def ask(dialer: Dialer, request: p.Message, timeout: float, python: str | None = None) -> p.Message:
    """One request on a connection of its own."""
    return (await _converse(dialer, request, timeout, python, lambda _: True))[0].message


async def clean(dialer: Dialer, request: p.Cleanup, python: str | None = None) -> p.Cleaned | p.Superseded:
    answer = await ask(dialer, request, 2 * request.grace + KILL_WAIT + GPU_KILL_WAIT + 60, python)
    assert isinstance(answer, p.Cleaned | p.Superseded)
    return answer


async def query(dialer: Dialer, request: p.Query, python: str | None = None) -> list[QueryReply]:
    frames = await _converse(dialer, request, _QUERY_TIMEOUT, python, lambda last: isinstance(last, p.NoMore))
    replies: list[QueryReply] = []
    for frame in frames[:-1]:
        if isinstance(frame.message, p.Found):
            replies.append(QueryReply(dialer, frame.message, frame.payload, frame.at))
        elif replies:
            replies[-1].frames.append(frame)
    return replies


async def _converse(
    dialer: Dialer,
    request: p.Message,
    timeout: float,
    python: str | None,
    is_last: Callable[[p.Message], bool],
) -> list[p.Frame]:
    stream = await dial(dialer, python)
    try:
        frames = await _collect(stream, request, timeout, is_last)
        await stream.close(1)
    finally:
        stream.abort()
    return frames


async def _collect(
    stream: Stream, request: p.Message, timeout: float, is_last: Callable[[p.Message], bool]
) -> list[p.Frame]:
    is_whole: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
    decoder = p.Decoder()
    frames: list[p.Frame] = []
    size = 0

    def on_data(data: bytes) -> None:
        nonlocal size
        if is_whole.done():
            return
        size += len(data)
        is_over = not data or size > _LONGEST_ANSWER
        try:
            while data:
                wanted = decoder.missing()
                complete, data = decoder.feed(data[:wanted]), data[wanted:]
                frames.extend(complete)
                if complete and is_last(complete[0].message):
                    stream.pause(data)
                    return is_whole.set_result(True)
        except p.ProtocolError:
            debuglog.passed_over()
            is_over = True
        if is_over:
            is_whole.set_result(False)

    stream.listen(on_data)
    stream.pipe.write(p.encode(request))
    if stream.pipe.closed:
        on_data(b"")
    await asyncio.wait([is_whole], timeout=timeout)
    if is_whole.done() and is_whole.result():
        return frames
    said = stream.stderr.decode(errors="replace").strip().splitlines()[-5:]
    raise HostError("\n".join(["it gave no answer", *said]), "Check the host, and try again.")
