"""Keeping a crash's traceback from filling a terminal once for each rank.

A traceback that says something new is shown at once, and whole. One that repeats another rank's, or that only tells of
a lost peer, is held for a moment: it is left out if the job is failing by then, and shown if it is not.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

_HEADER = b"Traceback (most recent call last):"
_HEADER_AT_END = re.compile(rb"(?:\[rank\d+\]: )?(?:Original )?Traceback \(most recent call last\):\n")
_RANK_PREFIX = re.compile(rb"\[rank\d+\]: ?")
_FILLER = re.compile(
    rb"\s*$|During handling of the above|The above exception was|frame #\d|Exception raised from"
)
_HOLD = 2.5  # without a probe a failure is known only from the exit, and torch takes its time over that
_NEARBY = 200
"""For so many lines of further output, a traceback counts as being in sight."""
_MOST_LINES = 2000
_MOST_BYTES = 1 << 20
_MOST_REMEMBERED = 64
_COMPARED = 200


@dataclass
class _Episode:
    """A rank's stderr for a moment, from the head of a traceback on."""

    rank: int
    ends: float | None = None
    is_shown: bool = False
    last_line: int = 0
    """How many lines the terminal had got by the end of its last traceback."""
    size: int = 0
    held: list[tuple[bytes, bytes]] = field(default_factory=list)
    """Each line, and what remains of it if the traceback is left out."""
    frames: list[bytes] | None = None
    """Those of the traceback that is being read; None between tracebacks."""
    is_of_peer: bool = False
    origins: set[tuple[bytes, ...]] = field(default_factory=set)
    """Each traceback's frames, with its exception's type."""
    gists: set[bytes] = field(default_factory=set)
    overtaking: set[tuple[bytes, ...]] = field(default_factory=set)
    """Origins in a chain that another rank has begun to show, and may yet get to."""


class TracebackFilter:
    """For one attempt. `is_of_peer` says whether an exception's line only tells of a lost peer."""

    def __init__(self, is_failing: Callable[[], bool], is_of_peer: Callable[[str], bool]) -> None:
        self.left_out: set[int] = set()
        """The ranks whose tracebacks were not shown."""
        self._is_failing = is_failing
        self._is_of_peer = is_of_peer
        self._episodes: dict[int, _Episode] = {}
        self._shown: deque[_Episode] = deque(maxlen=_MOST_REMEMBERED)
        self._lines = 0

    def take(self, rank: int, lines: bytes) -> bytes:
        """Takes lines of the rank's stderr, and returns those to show now."""
        if rank not in self._episodes and _HEADER not in lines:
            return self._counted(lines)
        return b"".join(self._take_line(rank, line) for line in lines.splitlines(keepends=True))

    def note_stdout(self, rank: int, lines: bytes) -> bytes:
        """Returns the stderr to show before these lines. A rank that prints on has survived its traceback."""
        episode = self._episodes.get(rank)
        held = b""
        if episode and not (episode.is_shown or self._is_failing()):
            held = self._show(episode)
        self._counted(lines)
        return held

    def due(self, now: float) -> list[tuple[int, bytes]]:
        """The lines whose wait is over, with their ranks."""
        for episode in self._episodes.values():
            episode.ends = episode.ends or now + _HOLD
        return [(e.rank, self._end(e)) for e in list(self._episodes.values()) if now >= (e.ends or now)]

    def finish(self) -> list[tuple[int, bytes]]:
        return [(episode.rank, self._end(episode)) for episode in list(self._episodes.values())]

    def rank_that_showed(self, lines: Iterable[str], preferred: Iterable[int]) -> int | None:
        """The rank under whose tag these lines of a traceback are still in sight, if they are."""
        gists = {_gist(line.encode(errors="replace")) for line in lines}
        wanted = {gist for gist in gists if gist.startswith(b'File "')} or gists
        ranks = [episode.rank for episode in self._in_sight() if wanted <= episode.gists]
        return next((rank for rank in (*preferred, *ranks) if rank in ranks), None)

    def _take_line(self, rank: int, line: bytes) -> bytes:
        header = _HEADER_AT_END.search(line)
        episode = self._episodes.get(rank)
        if episode is None and header is None:
            return self._counted(line)
        episode = episode or self._episodes.setdefault(rank, _Episode(rank))
        episode.size += len(line)
        is_in_traceback = header is not None or episode.frames is not None
        if header:
            # A progress bar may stand before it, on the same line.
            episode.frames = []
            remains = line[: header.start()].rstrip()
            is_news = False
            remains += b"\n" * bool(remains)
        else:
            remains, is_news = self._read(episode, line)
        episode.held.append((line, remains))
        if len(episode.gists) < _MOST_LINES:
            episode.gists.add(_gist(line))
        if not (episode.is_shown or is_news or episode.size > _MOST_BYTES):
            return b""
        lines = self._show(episode)
        if is_in_traceback:
            episode.last_line = self._lines
        return lines

    def _read(self, episode: _Episode, line: bytes) -> tuple[bytes, bool]:
        """Returns what must remain of the line, and whether it completes a traceback that says something new."""
        prefix = _RANK_PREFIX.match(line)
        text = line[prefix.end() :] if prefix else line
        if episode.frames is None:
            is_idle = _FILLER.match(text) or (episode.is_of_peer and prefix)
            if is_idle or self._has_shown(line):
                return b"", False
            return line, False
        if text.startswith(b" "):
            if text.startswith(b'  File "') and len(episode.frames) < _MOST_LINES:
                episode.frames.append(text.rpartition(b"/")[2])  # hosts' folders may differ
            return b"", False
        origin, episode.frames = (*episode.frames, text.partition(b":")[0].strip()), None
        others = [other for other in self._in_sight() if other.rank != episode.rank]
        overtakes = bool(episode.origins) and any(other.origins == episode.origins for other in others)
        if len(episode.origins) < _MOST_REMEMBERED:
            episode.origins.add(origin)
        episode.is_of_peer = self._is_of_peer(text[:2000].decode(errors="replace"))
        is_news = not (episode.is_of_peer or any(origin in other.origins for other in others))
        if is_news and (overtakes or episode.overtaking) and len(episode.overtaking) < _MOST_REMEMBERED:
            episode.overtaking.add(origin)
            return b"", False
        if episode.is_of_peer or self._has_shown(line):
            return b"", is_news
        return line, is_news

    def _has_shown(self, line: bytes) -> bool:
        gist = _gist(line)
        return any(gist in episode.gists for episode in self._in_sight())

    def _in_sight(self) -> list[_Episode]:
        return [episode for episode in self._shown if self._lines - episode.last_line <= _NEARBY]

    def _show(self, episode: _Episode) -> bytes:
        lines, episode.held = self._counted(b"".join(line for line, _ in episode.held)), []
        if not episode.is_shown:
            episode.is_shown = True
            episode.last_line = self._lines
            self._shown.append(episode)
        return lines

    def _end(self, episode: _Episode) -> bytes:
        del self._episodes[episode.rank]
        if episode.is_shown:
            return b""
        is_news = bool(episode.overtaking.difference(*(other.origins for other in self._in_sight())))
        if is_news or episode.frames is not None or not self._is_failing():
            return self._show(episode)
        self.left_out.add(episode.rank)
        return self._counted(b"".join(remains for _, remains in episode.held))

    def _counted(self, lines: bytes) -> bytes:
        self._lines += lines.count(b"\n")
        return lines


def _gist(line: bytes) -> bytes:
    """What is alike on every rank: a frame without its folder, and any other line without its numbers."""
    text = _RANK_PREFIX.sub(b"", line[:2000], count=1).strip()
    if text.startswith(b'File "'):
        return b'File "' + text[6:].rpartition(b"/")[2]
    return re.sub(rb"\d+", b"0", text[:_COMPARED])[: _COMPARED // 2]
