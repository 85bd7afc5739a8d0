"""What the watchdog is told: agents' messages, and these of the launcher's own. They make up events.jsonl."""

from typing import Any, NamedTuple

from launcher.common import protocol
from launcher.common.protocol import Message


class Began(NamedTuple):
    attempt: int
    stall_warning: float
    stall_timeout: float | None
    independent: bool


class Interrupted(NamedTuple):
    signum: int


class HostLost(NamedTuple):
    reason: str


class Stopping(NamedTuple):
    """The launcher has told the agents to stop. What happens from here on is no cause."""


class Unchecked(NamedTuple):
    """Nobody could confirm that the host is clean."""


_OWN: dict[str, Any] = {kind.__name__: kind for kind in (Began, Interrupted, HostLost, Stopping, Unchecked)}


class Event(NamedTuple):
    time: float
    """On the launcher's clock alone, in seconds of running time."""
    host: int | None
    what: Message

    def to_json(self) -> dict[str, Any]:
        fields: Any = self.what
        return {
            "time": round(self.time, 3),
            "host": self.host,
            "event": type(fields).__name__,
            **fields._asdict(),
        }

    @staticmethod
    def from_json(line: dict[str, Any]) -> "Event | None":
        """Passes over events and fields that it does not know."""
        kind = _OWN.get(line["event"]) or protocol.TYPES.get(line["event"])
        if kind is None:
            return None
        return Event(
            line["time"], line["host"], kind(**{key: line[key] for key in kind._fields if key in line})
        )
