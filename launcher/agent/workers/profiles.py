"""The agent's side of `launch profile`: it passes the request to the probes, and hands out their traces."""

from __future__ import annotations

import binascii
import time
import zlib

from launcher import protocol as p
from launcher.agent.devices.shortage import memory_supplies
from launcher.agent.workers.group import WorkerGroup
from launcher.agent.workers.probes import Probe
from launcher.common import runtime
from launcher.common.threads import in_thread

_MOST_MEMORY = 2 << 30
_PIECE_BYTES = 512 << 10  # about a tenth of that travels


class Profiles:
    """Asks ranks to profile themselves, and serves their traces in pieces."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        self._asked: dict[int, Probe | None] = {}

    def request(self, order: p.Profile) -> None:
        asked = {rank: self._group.probe_of(rank) for rank in order.ranks}
        if order.steps:
            self._asked = asked
        # Together the traces may take half of what is free.
        free = min((each.free for each in memory_supplies() if each.total), default=2 * _MOST_MEMORY)
        memory = min(_MOST_MEMORY, free // 2 // max(1, len(asked)))
        for probe in filter(None, asked.values()):
            runtime.remove(probe.trace_path)
            self._group.probes.ask_for_profile(probe, order.first_step, order.steps, memory)

    async def news(self) -> p.Profiled:
        problems = {rank: _problem_of(probe) for rank, probe in self._asked.items()}
        return p.Profiled([(rank, each) for rank, each in problems.items() if each is not None], time.time())

    async def read(self, request: p.ReadTrace) -> p.TracePiece:
        probe = self._asked[request.rank]
        assert probe
        return p.TracePiece(await in_thread(lambda: _piece_of(probe.trace_path, request.offset)))


def _problem_of(probe: Probe | None) -> str | None:
    if probe is None:
        return "no probe runs there"
    if probe.profile_problem is None and not probe.connection:
        return "it ended first"
    return probe.profile_problem


def _piece_of(path: str, offset: int) -> str:
    with open(path, "rb") as file:
        file.seek(offset)
        data = file.read(_PIECE_BYTES)
    if not data:
        runtime.remove(path)
    return binascii.b2a_base64(zlib.compress(data, 3)).decode() if data else ""
