"""What all messages have in common, and the tags under which they travel."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

Same = TypeVar("Same", bound="Message")

KINDS: dict[str, type[Message]] = {}
TAGS: dict[type[Message], str] = {}


@dataclasses.dataclass(frozen=True)
class Message:
    """The base of every command and report. Messages of different kinds are never equal, and every message is true.

    Its two methods are named as on a named tuple, which the project's other records are.
    """

    def _asdict(self) -> dict[str, Any]:
        """The fields by name. Unlike `dataclasses.asdict`, it does not copy their values."""
        return dict(vars(self))

    def _replace(self: Same, **changes: Any) -> Same:
        return dataclasses.replace(self, **changes)


def tagged(tag: str) -> Callable[[type[Same]], type[Same]]:
    """Gives a kind of message the tag under which it travels."""

    def register(kind: type[Same]) -> type[Same]:
        assert tag not in KINDS
        KINDS[tag] = kind
        TAGS[kind] = tag
        return kind

    return register
