"""Telling logs from checkpoints. Trainers keep both in one folder, and with its logs that would never be at rest."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from launcher import protocol as p
from launcher.common import debuglog

_NAMES = (
    *("*.log", "*.out", "*.err", "*.wandb", "*.tfevents.*", "log.*", "logs.*", "log_*.txt", "log-*.txt"),
    *("*_log.txt", "*_log.csv", "*_log.jsonl", "logging.jsonl", "metrics.csv", "metrics.jsonl"),
    *("history.csv", "history.jsonl", "*.lock", "*.pid"),
)
_NAME = re.compile("|".join(map(fnmatch.translate, _NAMES)))
_LEAST_SECONDS = 30.0
_LEAST_APPENDS = 3
_FASTEST_GROWTH = 100_000  # bytes a second; a checkpoint is written far faster
_TAIL_BYTES = 256
_MOST_FOLLOWED = 100


def has_a_logs_name(path: str) -> bool:
    return bool(_NAME.match(os.path.basename(path)))


class _Growth(NamedTuple):
    """How one file has grown while it was watched."""

    began: float
    first_size: int
    appends: int
    size: int
    tail: bytes


class LogFinder:
    """Finds the logs that have other names: files that are only appended to, slowly and for a long time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._growing: dict[str, _Growth] = {}

    def find(self, changed: Mapping[str, p.FileEntry], now: float) -> list[str]:
        """`changed` are the files that have changed since the last look."""
        found = []
        for path, entry in changed.items():
            before = self._growing.pop(path, None)
            if len(self._growing) >= _MOST_FOLLOWED:
                continue
            growth = _Growth(now, entry["size"], 0, entry["size"], self._tail(path, entry["size"]))
            if before and entry["size"] > before.size and self._tail(path, before.size) == before.tail:
                growth = growth._replace(
                    began=before.began, first_size=before.first_size, appends=before.appends + 1
                )
            self._growing[path] = growth
            seconds = now - growth.began
            is_slow = growth.size - growth.first_size < _FASTEST_GROWTH * seconds
            if is_slow and seconds >= _LEAST_SECONDS and growth.appends >= _LEAST_APPENDS:
                found.append(path)
        return found

    def forget(self) -> None:
        """The files have come to rest, so none of them is in the way."""
        self._growing.clear()

    def _tail(self, path: str, end: int) -> bytes:
        with debuglog.suppress(OSError), open(os.path.join(self._folder, path), "rb") as file:
            return os.pread(file.fileno(), min(end, _TAIL_BYTES), max(0, end - _TAIL_BYTES))
        return b""
