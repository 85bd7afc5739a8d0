"""The launcher's stdout and stderr. Neither can block the caller, and neither's failure harms the job."""

import fcntl
import itertools
import os
import select
import stat
import sys
import termios
import time
from collections.abc import Callable

from launcher import wording
from launcher.common import debuglog
from launcher.common.spool import Record
from launcher.output.writer import BackgroundWriter

STDOUT, STDERR = 1, 2
_TERMINAL_BACKLOG = 16 << 20
_PIPE_BACKLOG = 256 << 20
_WIDE_PIPE = 1 << 20  # the most that Linux grants by default
_ERASE_LINE, _ERASE_LINE_ABOVE = b"\r\x1b[K", b"\x1b[A\x1b[K"
_STYLES = {"": "2", "warning": "1;33", "error": "1;31"}
_DROPPED = b"\nlaunch: warning: output came faster than it was read; what was skipped is in the run's logs\n"


def wants_colour(fd: int) -> bool:
    return os.isatty(fd) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def announcement(text: str, level: str, colour: bool, width: int | None = None) -> str:
    prefix = f"launch: {level}:" if level else "launch:"
    text = f"{prefix} {wording.printable(text)}"
    if width:
        text = wording.wrap(text, width)
    if colour:
        text = text.replace(prefix, f"\x1b[{_STYLES[level]}m{prefix}\x1b[0m", 1)
    return text + "\n"


def terminal_width(fd: int) -> int | None:
    try:
        return os.get_terminal_size(fd).columns or 80
    except OSError:
        debuglog.passed_over()
        return None


class Console:
    """Writes the workers' output and the launcher's messages to stdout and stderr, without ever blocking."""

    def __init__(self, write: Callable[[int, bytes], None] | None = None) -> None:
        """`write` replaces the file descriptors, for a caller such as a notebook that has none to speak of."""
        self._write = write or self._write_fd
        self.is_the_process_own = write is None
        self.is_terminal = {fd: write is None and os.isatty(fd) for fd in (STDOUT, STDERR)}
        self._colour = write is None and wants_colour(STDERR)
        self._broken: set[int] = set()
        # Streams that lead to one file or terminal share a thread, which keeps their order, and a cursor.
        shared = write is not None or _same_file(STDOUT, STDERR)
        self._target = {STDOUT: STDERR if shared else STDOUT, STDERR: STDERR}
        self._writers: dict[int, BackgroundWriter] = {}
        for target in set(self._target.values()):
            backlog = _TERMINAL_BACKLOG if self.is_terminal[target] else _PIPE_BACKLOG
            self._writers[target] = BackgroundWriter(self._flush, backlog)
        self._unfinished: dict[int, object] = {}
        self._live = b""
        capable = os.environ.get("TERM") != "dumb"
        self._live_fd = next((fd for fd in (STDERR, STDOUT) if self.is_terminal[fd] and capable), None)

    @property
    def has_live_line(self) -> bool:
        return self._live_fd is not None

    def width(self) -> int:
        return terminal_width(self._live_fd or STDERR) or 80

    def height(self) -> int:
        with debuglog.suppress(OSError):
            return os.get_terminal_size(self._live_fd or STDERR).lines or 24
        return 24

    def say(self, text: str, level: str = "") -> None:
        width = None
        if self.is_terminal[STDERR]:
            width = terminal_width(STDERR)
        self.show(announcement(text, level, self._colour, width))

    def show(self, lines: str) -> None:
        reset = b"\x1b[0m" if self._colour else b""  # whatever style a worker left on
        self.write(STDERR, reset + lines.encode())

    def continues(self, fd: int, owner: object) -> bool:
        """Whether the cursor stands in a line that `owner` began."""
        return owner is not None and self._unfinished.get(self._target[fd]) == owner

    def write(self, fd: int, data: bytes, owner: object = None) -> None:
        """A line that one owner left unfinished is ended before another's text."""
        target = self._target[fd]
        if target in self._unfinished and not self.continues(fd, owner):
            data = b"\n" + data
        self._unfinished.pop(target, None)
        if not data.endswith(b"\n"):
            self._unfinished[target] = owner
        if self._live and self._live_fd and self._target[self._live_fd] == target:
            erase = self._erasure()
            self._live = b"" if target in self._unfinished else self._live
            data = erase + data + self._live
        self._writers[target].put(fd, data)

    def note_new_line(self, fd: int) -> None:
        """The terminal has echoed the user's Enter."""
        self._unfinished.pop(self._target[fd], None)

    def show_live(self, rows: list[bytes]) -> None:
        """Redraws the bottom rows of a terminal, for progress."""
        live = b"\n".join(rows)
        if self._live_fd and live != self._live and self._target[self._live_fd] not in self._unfinished:
            erase = self._erasure()
            self._live = live
            self._writers[self._target[self._live_fd]].put(self._live_fd, erase + live)

    def _erasure(self) -> bytes:
        return _ERASE_LINE + _ERASE_LINE_ABOVE * self._live.count(b"\n")

    def skip_ahead(self) -> None:
        for writer in self._writers.values():
            writer.skip_ahead()

    async def drain(self, fd: int, patience: Callable[[], float]) -> bool:
        """Waits while the reader takes output, however slowly. Returns whether everything was written."""
        writer = self._writers[self._target[fd]]
        if not (self.is_the_process_own and _is_pipe(fd)):
            return await writer.drain(patience)
        # What fits into the pipe reaches the reader even after we have gone.
        with debuglog.suppress(OSError, AttributeError):  # only Linux has this
            if fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) < _WIDE_PIPE:
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _WIDE_PIPE)
        # A write returns only when whole pages are free, which may take a slow reader minutes.
        return await writer.drain(patience, lambda: _unread(fd))

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()

    def _flush(self, batch: list[Record], dropped: bool) -> None:
        if dropped:
            self._writers[STDERR].put(STDERR, _DROPPED)
        for fd, records in itertools.groupby(batch, key=lambda record: record[0]):
            try:
                if fd not in self._broken:
                    self._write(fd, b"".join(data for _, data in records))
            except (OSError, ValueError) as error:
                self._broken.add(fd)
                if fd == STDOUT:
                    text = f"cannot write to stdout ({error}); the job goes on, and its output is in the run's logs"
                    self._writers[STDERR].put(STDERR, announcement(text, "warning", self._colour).encode())

    def _write_fd(self, fd: int, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[os.write(fd, view[: 1 << 14]) :]
                self._writers[self._target[fd]].progressed = time.monotonic()
            except BlockingIOError:  # another program made the terminal non-blocking
                select.select([], [fd], [], 1)


def _is_pipe(fd: int) -> bool:
    with debuglog.suppress(OSError):
        return stat.S_ISFIFO(os.fstat(fd).st_mode)
    return False


def _unread(pipe: int) -> int:
    """How many bytes wait in the pipe."""
    with debuglog.suppress(OSError):
        return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
    return 0


def _same_file(one: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(one, other)
    except OSError:
        debuglog.passed_over()
        return False
