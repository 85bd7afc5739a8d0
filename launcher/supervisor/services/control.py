"""The socket through which `launch status`, `stacks` and `stop` reach a live launcher: one line of JSON each way."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from typing import Any

from launcher.common import debuglog, runtime
from launcher.common.control import launcher_file
from launcher.common.waiting import within
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Examined
from launcher.protocol import Inspect
from launcher.render.findings import describe_slow
from launcher.render.hardware import describe_trouble
from launcher.render.status import live_rows
from launcher.supervisor.attempt import Attempt

_CALLER_PATIENCE = 30.0
_REFRESH_INTERVAL = 2.0
_GLANCE = Inspect(activity=True, operations=False, module="", detail="none")
_STACKS_TIME = 2.5
_DETAILED_STACKS_TIME = 11.0

Answer = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


@contextlib.asynccontextmanager
async def serving(run_id: str, answer: Answer, warn: Callable[[str], None]) -> AsyncIterator[None]:
    server: asyncio.Server | None = None
    ours: os.stat_result | None = None

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(json.dumps(await answer(json.loads(await reader.readline()))).encode() + b"\n")
        writer.transport.set_write_buffer_limits(0)
        await writer.drain()

    async def on_caller(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Whatever a caller does, or fails to do, is its own trouble.
        with debuglog.suppress(Exception, asyncio.CancelledError):
            await within(_CALLER_PATIENCE, converse(reader, writer))
        writer.transport.abort()

    async def serve() -> None:
        nonlocal server, ours
        runtime.restore_runtime_dir()
        path = launcher_file(run_id, "socket")  # in a folder that only this user can enter
        listener = socket.socket(socket.AF_UNIX)
        runtime.remove(path)  # of a launcher that was taken over from
        listener.bind(path)
        os.chmod(path, 0o600)
        ours = os.stat(path)
        server = await asyncio.start_unix_server(on_caller, sock=listener)

    async def keep_serving() -> None:
        while True:
            await asyncio.sleep(_REFRESH_INTERVAL)
            with debuglog.suppress(OSError):
                path = launcher_file(run_id, "socket")
                runtime.touch(path, launcher_file(run_id, "lock"))
                if server and not os.path.exists(path):
                    server.close()
                    await serve()

    try:
        await serve()
    except OSError as error:
        warn(f"`launch status`, `stacks` and `stop` must ask the hosts about this run: {error}")
    keeping = asyncio.create_task(keep_serving())
    try:
        yield
    finally:
        keeping.cancel()
        if server and ours:
            with debuglog.suppress(OSError):
                if os.path.samestat(ours, os.stat(path := launcher_file(run_id, "socket"))):
                    os.unlink(path)
            server.close()


def look_for(question: str) -> Inspect:
    """The look that answers `status`, or `stacks` with perhaps `all` and `native`."""
    topic, *wishes = question.split()
    if topic != "stacks":
        return _GLANCE
    seconds = _DETAILED_STACKS_TIME if wishes else _STACKS_TIME
    return _GLANCE._replace(detail=" ".join(["fresh", *wishes]), seconds=seconds)


async def answer_about(attempt: Attempt | None, question: str) -> dict[str, Any]:
    """Answers what only the workers can tell."""
    if attempt is None:
        return {"snapshots": [], "ranks": [], "summary": "", "findings": []}
    seen = await attempt.look(look_for(question))
    return answer_from(attempt.state, seen, question, attempt.relay.last_line, attempt.prompts.ranks)


def answer_from(
    state: AttemptState,
    seen: Examined,
    question: str,
    last_line: Callable[[int], bytes],
    debugging: Container[int],
) -> dict[str, Any]:
    """The answer that a look gives. `last_line` takes a rank, or the number of a task."""
    ranks = range(len(state.ranks))
    if question.startswith("stacks"):
        found = {each["rank"]: each for each in seen.snapshots}
        return {"snapshots": [found.get(rank, {"rank": rank}) for rank in filter(state.is_busy, ranks)]}
    lines = {rank: last_line(source) for rank, source in state.sources.items()}
    texts = [state.stall.text] if state.stall else []
    texts += [describe_slow(slow, state) for slow in state.slow[:2]]
    texts += [drag.text.partition("\n")[0] for drag in state.drags[-3:]]
    texts += [describe_trouble(each, state.plan) for each in state.troubles[:2]]
    if state.settings.tasks:
        texts.append(f"{state.tasks.ended} of {state.tasks.count} tasks have ended")
    answer = {"ranks": live_rows(state, seen, lines, debugging), "summary": "\n".join(texts)}
    return answer | {"findings": [drag._asdict() for drag in state.drags]}
