"""One stream's bytes to whole lines, with progress bars reduced to their latest state.

A bar is redrawn in place, and several bars by moving the cursor up. So the rows that may yet be redrawn are held back.
"""

import re

LONGEST_LINE = 1 << 20
_MOST_ROWS = 48
_CONTROL = rb"\r|\x1b\[(?:[0-9]{0,2}A|2K|\?25[lh])"
_HAS_CONTROL, _PIECES = re.compile(_CONTROL), re.compile(rb"(\n|%s)" % _CONTROL)
_UNFINISHED_CONTROL = re.compile(rb"\x1b(?:\[\??[0-9]{0,2})?\Z")
_UNFINISHED_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,3}\Z")
_ERASE, _HIDE_CURSOR, _SHOW_CURSOR = b"\x1b[2K", b"\x1b[?25l", b"\x1b[?25h"


class LineAssembler:
    """Collects one stream's bytes into lines, and keeps the latest state of a progress bar."""

    def __init__(self) -> None:
        self._rows = [b""]
        self._row = self._highest = 0
        """The cursor's, and the one furthest up that it has been in since the last tick."""
        self._whole: list[bytes] = []
        self._cut_off = b""
        self._overwrites = self._is_redrawn = self._was_erased = False
        self._is_live = False
        """Between the hiding and the showing of the cursor, as rich does it, every row may be redrawn."""

    @property
    def is_pending(self) -> bool:
        return self._rows != [b""] or bool(self._cut_off)

    @property
    def is_progress(self) -> bool:
        return self._is_redrawn or self._is_live or len(self._rows) > 1

    @property
    def shown(self) -> list[bytes]:
        """The rows that are held back, as a terminal would show them."""
        return [row for row in self._rows if row.strip()]

    def feed(self, data: bytes) -> bytes:
        """Returns whole lines, or a piece of one that has grown too long to hold."""
        data, self._cut_off = (self._cut_off + data).replace(b"\r\n", b"\n"), b""
        if cut_off := _UNFINISHED_CONTROL.search(data, len(data) - 5):
            data, self._cut_off = data[: cut_off.start()], cut_off[0]
        if (
            self.is_progress
            or self._overwrites
            or ((b"\r" in data or b"\x1b" in data) and _HAS_CONTROL.search(data))
        ):
            for piece in filter(None, _PIECES.split(data)):
                self._take(piece)
        else:
            text = self._rows[0] + data
            cut = text.rfind(b"\n") + 1
            self._whole.append(text[:cut])
            self._rows[0] = text[cut:]
        if sum(map(len, self._rows)) > LONGEST_LINE:
            self._release(self._row)
            row = self._rows[0]
            if tail := _UNFINISHED_CHARACTER.search(row, len(row) - 4):
                cut = tail.start()
            else:
                cut = len(row)
            self._whole.append(row[:cut])
            self._rows = [row[cut:]]
        return self._take_whole()

    def tick(self) -> bytes:
        """Returns the lines to which the cursor has not gone back since the last call."""
        if not self._is_live:
            self._release(self._highest)
        self._highest = self._row
        return self._take_whole()

    def finish(self) -> bytes:
        """Returns the rest. Nothing may be fed afterwards."""
        self._rows[self._row] += self._cut_off
        while self._rows and not self._rows[-1]:
            self._rows.pop()
        return b"".join(row + b"\n" for row in [*self._rows, *[b""] * (self._row - len(self._rows))])

    def _take(self, piece: bytes) -> None:
        if piece == b"\n":
            self._go_down()
        elif piece == b"\r":
            self._overwrites = True
        elif piece == _ERASE:
            self._rows[self._row] = b""
            self._was_erased = True
            self._is_redrawn = True
        elif piece in (_HIDE_CURSOR, _SHOW_CURSOR):
            self._is_live = piece == _HIDE_CURSOR
            self._release(self._row)
        elif _HAS_CONTROL.fullmatch(piece):
            self._row = max(0, self._row - int(piece[2:-1] or 1))
            self._highest = min(self._highest, self._row)
            self._is_redrawn = True
        else:
            if self._was_erased and self._is_live:  # what has not been erased is there to stay
                self._release(self._row)
            if self._overwrites:
                self._rows[self._row] = piece
            else:
                self._rows[self._row] += piece
            self._is_redrawn |= self._overwrites
            self._overwrites = self._was_erased = False

    def _go_down(self) -> None:
        is_plain = self._rows[self._row] and not (self._is_redrawn or self._is_live)
        self._row += 1
        if self._row == len(self._rows):
            self._rows.append(b"")
        self._overwrites = self._is_redrawn = bool(self._rows[self._row])
        self._release(self._row if is_plain else self._row - _MOST_ROWS)

    def _release(self, count: int) -> None:
        if count > 0:
            self._whole += [row + b"\n" for row in self._rows[:count]]
            del self._rows[:count]
            self._row -= count
            self._highest = max(0, self._highest - count)

    def _take_whole(self) -> bytes:
        whole, self._whole = b"".join(self._whole), []
        return whole
