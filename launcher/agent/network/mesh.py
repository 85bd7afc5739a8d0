"""What an agent knows of its neighbours, from the heartbeats that they exchange. It does no I/O."""

from __future__ import annotations

from typing import Any

from launcher.protocol import Begin, FirstEnding

RUNNING, FINISHED, ENDING = "running", "finished", "ending"
# Among tasks, any other ending is that host's own affair.
_ENDINGS_OF_ALL_TASKS = ("stream-closed", "stopped")

News = dict[str, Any]


class Neighbour:
    """Another agent with which this one exchanges heartbeats."""

    def __init__(self, address: str, port: int, heard: float) -> None:
        self.address = address
        self.port = port
        self.heard = heard
        self.state = RUNNING
        self.hears: dict[int, float] = {}  # when it last heard its own neighbours, on our clock
        self.knows = RUNNING  # our state, as far as it has confirmed


class Mesh:
    """One attempt's neighbours. Who has finished, and who began to end, is passed on from host to host."""

    def __init__(self, begin: Begin | None = None, heard: float = 0.0) -> None:
        """`heard` is when the silence of a neighbour that never answers begins."""
        self.host = begin.host if begin else -1
        self.state = RUNNING
        self.finished = 0
        """A bit for each host whose workers have succeeded."""
        self.ending: FirstEnding | None = None
        peers = begin.peers if begin else []
        self.neighbours = {host: Neighbour(address, port, heard) for host, address, port in peers}
        self._token = begin.token if begin else ""
        self._has_tasks = bool(begin and begin.has_tasks)

    def forget(self, host: int) -> None:
        self.neighbours.pop(host, None)

    def finish(self) -> None:
        """This host's workers have succeeded, so nobody need miss it from now on."""
        self.state = FINISHED
        self.finished |= 1 << self.host

    def end(self, reason: str, lost: list[int]) -> None:
        """This host is ending its workers, so the others' cannot go on either."""
        self.state = ENDING if self.state == RUNNING else self.state
        self.ending = self.ending or FirstEnding(host=self.host, reason=reason, lost=lost)

    def silences(self, now: float) -> list[tuple[int, float]]:
        """For each neighbour that should be running, how long neither we nor our other neighbours heard it."""
        everyone = self.neighbours.values()
        return [
            (host, now - max(each.heard, *(other.hears.get(host, each.heard) for other in everyone)))
            for host, each in self.neighbours.items()
            if each.state == RUNNING and not self.finished >> host & 1
        ]

    def all_know(self, now: float, silent_after: float) -> bool:
        """Whether leaving now would not look like a power cut to a neighbour."""
        return all(
            each.knows == self.state or each.state != RUNNING or now - each.heard > silent_after
            for each in self.neighbours.values()
        )

    def news_for(self, host: int, now: float) -> News:
        hears = [(other, round(now - each.heard, 1)) for other, each in self.neighbours.items()]
        news = {"token": self._token, "to": host, "from": self.host, "state": self.state, "hears": hears}
        gossip = {"finished": f"{self.finished:x}", "ending": self.ending}
        return {**news, **gossip, "yours": self.neighbours[host].state}

    def take(self, news: News, now: float) -> int:
        """Takes a neighbour's news, and returns which it is. Raises ValueError for anyone else's."""
        is_for_us = self._token and (news["token"], news["to"]) == (self._token, self.host)
        if not is_for_us or news["from"] not in self.neighbours:
            raise ValueError("not of this attempt")
        neighbour = self.neighbours[news["from"]]
        neighbour.heard, neighbour.knows = now, news["yours"]
        if neighbour.state == RUNNING:
            neighbour.state = news["state"]
        neighbour.hears = {host: now - silence for host, silence in news["hears"]}
        self.finished |= int(news["finished"], 16)
        if news["ending"] and (not self._has_tasks or news["ending"]["reason"] in _ENDINGS_OF_ALL_TASKS):
            self.ending = self.ending or news["ending"]
        return int(news["from"])
