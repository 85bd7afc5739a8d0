"""The state of the `random` module, from which some imports draw a number. Lightning's does, through rich."""

from __future__ import annotations

import sys
from typing import Any

State = tuple[int, ...]
"""The generator's words, and how many of them are used up. Empty until the module is imported."""

_WORDS = 624
_MOST_REFILLS = 16


def current() -> State:
    module: Any = sys.modules.get("random")
    return tuple(module.getstate()[1]) if hasattr(module, "getstate") else ()


def has_drawn(before: State) -> bool:
    state = current()
    is_just_imported = not before and state[-1:] == (_WORDS,)
    return state != before and not is_just_imported


def was_seeded(before: State) -> bool:
    """Whether more has happened since then than that a few numbers were drawn."""
    words = current()[:-1]
    generator = sys.modules["random"].Random()
    generator.setstate((generator.VERSION, before, None))
    for _ in range(_MOST_REFILLS):
        if generator.getstate()[1][:-1] == words:
            return False
        generator.getrandbits(32 * _WORDS)
    return True
