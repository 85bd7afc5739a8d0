"""A bounded queue of bytes that overflows to disk, and then forgets its oldest part."""

from __future__ import annotations

import marshal
import tempfile
from collections import deque
from collections.abc import Iterator
from typing import IO

from launcher.common import debuglog

_SEGMENT_BYTES = 2 << 20
_RECORD_OVERHEAD = 100
_MOST_SEGMENTS_IN_MEMORY = 3

Record = tuple[int, bytes]


class Spool:
    """Queues output for a reader that may be slow or away, without ever blocking the writer."""

    def __init__(self, limit: int, folder: str | None = None) -> None:
        self._most_segments = max(2, limit // _SEGMENT_BYTES)
        self._folder = folder
        self._oldest: deque[Record] = deque()
        self._segments: deque[IO[bytes] | list[Record]] = deque()
        self._newest: list[Record] = []
        self._newest_bytes = 0
        self._dropped = False

    def __bool__(self) -> bool:
        return bool(self._oldest or self._segments or self._newest)

    def __iter__(self) -> Iterator[Record]:
        """The records, oldest first. None is taken away."""
        yield from self._oldest
        for segment in self._segments:
            yield from self._read(segment)
        yield from self._newest

    @property
    def nearly_full(self) -> bool:
        return len(self._segments) >= self._most_segments - 1 or self._in_memory() > 0

    def take_dropped(self) -> bool:
        """Whether anything was dropped since the last call."""
        dropped, self._dropped = self._dropped, False
        return dropped

    def push(self, key: int, data: bytes) -> None:
        self._newest.append((key, data))
        self._newest_bytes += len(data) + _RECORD_OVERHEAD
        if self._newest_bytes >= _SEGMENT_BYTES:
            self._segments.append(self._store(self._take_newest()))
            while len(self._segments) > self._most_segments or self._in_memory() > _MOST_SEGMENTS_IN_MEMORY:
                self._drop_oldest_segment()

    def pop(self) -> Record | None:
        if not self._oldest:
            self._oldest.extend(self._take_oldest_segment() if self._segments else self._take_newest())
        if self._oldest:
            return self._oldest.popleft()
        return None

    def skip_ahead(self) -> None:
        """Drops everything but the newest segment's worth."""
        if self._segments:
            self._oldest.clear()
        while self._segments:
            self._drop_oldest_segment()

    def _drop_oldest_segment(self) -> None:
        segment = self._segments.popleft()
        if not isinstance(segment, list):
            segment.close()
        self._dropped = True

    def _in_memory(self) -> int:
        return sum(isinstance(segment, list) for segment in self._segments)

    def _take_newest(self) -> list[Record]:
        records, self._newest, self._newest_bytes = self._newest, [], 0
        return records

    def _store(self, records: list[Record]) -> IO[bytes] | list[Record]:
        try:
            file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - open until it is read
            file.write(marshal.dumps(records))
            file.flush()
        except OSError:
            debuglog.passed_over()
            return records
        return file

    def _take_oldest_segment(self) -> list[Record]:
        segment = self._segments.popleft()
        records = self._read(segment)
        if not isinstance(segment, list):
            segment.close()
        return records

    @staticmethod
    def _read(segment: IO[bytes] | list[Record]) -> list[Record]:
        if isinstance(segment, list):
            return segment
        segment.seek(0)
        records: list[Record] = marshal.loads(segment.read())
        return records
