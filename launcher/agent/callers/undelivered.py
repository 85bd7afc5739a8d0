"""The file in which an agent leaves its last reports, since it does not stay for an absent launcher.

It holds frames: the agent's `Found`, the attempt's history, and the numbered messages that were not confirmed.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterable, Iterator

from launcher import protocol as p
from launcher.agent.processes import registry
from launcher.agent.processes.registry import Registration
from launcher.agent.uplink import RECENT_OUTPUT_BYTES
from launcher.common import debuglog, runtime


def save(registration: Registration, frames: Iterable[bytes]) -> bool:
    """Returns whether all of them could be written."""
    with debuglog.suppress(OSError):
        unfinished = registration.path("scratch-undelivered")
        try:
            with open(unfinished, "wb") as file:
                file.writelines(frames)
            os.replace(unfinished, registration.path(registry.UNDELIVERED))
            return True
        finally:
            runtime.remove(unfinished)
    return False


class File:
    """What one agent has left. Raises OSError if it has left nothing."""

    def __init__(self, run_id: str, agent: int) -> None:
        self._path = registry.path_of(run_id, agent, registry.UNDELIVERED)
        self._confirmed_path = registry.path_of(run_id, agent, registry.CONFIRMED)
        self._file = open(self._path, "rb")  # noqa: SIM115 - another caller may remove it meanwhile

    def __iter__(self) -> Iterator[p.Frame]:
        self._file.seek(0)
        decoder = p.Decoder()
        while data := self._file.read(1 << 18):
            yield from decoder.feed(data)

    @property
    def confirmed(self) -> int:
        """How many of the messages a launcher has confirmed since the agent left."""
        with debuglog.suppress(OSError, ValueError), open(self._confirmed_path) as file:
            return int(file.read())
        return 0

    def confirm(self, count: int) -> None:
        with debuglog.suppress(OSError), open(self._confirmed_path, "w") as file:
            file.write(str(count))

    def remove(self) -> None:
        runtime.remove(self._path, self._confirmed_path)


def answer_attach(frames: Iterable[p.Frame], request: p.Attach, now: float) -> Iterator[p.Frame]:
    """What the agent would have answered."""
    for frame in frames:
        if isinstance(frame.message, p.Found):
            yield p.Frame(p.Attached(frame.message.received), at=now)
        elif frame.sequence > request.received:
            yield frame


def answer_query(frames: Iterable[p.Frame], query: p.Query, confirmed: int, now: float) -> list[p.Frame]:
    """What the agent would have answered, had it had `confirmed` as its last acknowledgement."""
    rest = iter(frames)
    first = next(rest)
    assert isinstance(first.message, p.Found)
    found = first.message._replace(state="gone", launcher_silence=None)
    history: list[p.Frame] = []
    output: deque[p.Frame] = deque()
    size = 0
    for frame in rest:
        if not frame.sequence:
            if query.wants_history:
                history += [frame]
        elif frame.sequence <= confirmed:
            is_drained = found.is_drained or isinstance(frame.message, p.Drained)
            found = found._replace(confirmed=frame.sequence, is_drained=is_drained)
        elif (
            isinstance(frame.message, p.Output)
            and query.output_after is not None
            and frame.at > query.output_after
        ):
            output.append(frame)
            size += len(frame.payload)
            while size > RECENT_OUTPUT_BYTES:
                size -= len(output.popleft().payload)
    return [first._replace(message=found, at=now), *history, *output]
