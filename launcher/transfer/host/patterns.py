"""Whether a path is among those that some names or shell patterns mean, without looking at a disk."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Sequence


def covers(patterns: Iterable[str], path: str) -> bool:
    """Whether one of the patterns matches this normalised path, or a folder above it."""
    for pattern in map(os.path.normpath, patterns):
        if pattern == "." and not path.startswith(("/", "..")):
            return True
        if _matches_start(pattern.split("/"), path.split("/")):
            return True
    return False


def _matches_start(pattern: Sequence[str], path: Sequence[str]) -> bool:
    if not pattern or not path:
        return not pattern
    first = pattern[0]
    name = path[0]
    is_visible = bool(name) and not name.startswith(".")
    if first == "**":
        return _matches_start(pattern[1:], path) or (is_visible and _matches_start(pattern, path[1:]))
    fits = first == name or ((is_visible or first.startswith(".")) and fnmatch.fnmatchcase(name, first))
    return fits and _matches_start(pattern[1:], path[1:])
