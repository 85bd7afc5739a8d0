"""One stream's bytes to whole lines, with progress bars reduced to their latest state."""

import re

LONGEST_LINE = 1 << 20
_OVERWRITTEN = re.compile(rb"^[^\n]*\r(?=[^\r\n])", re.MULTILINE)
_TRAILING_RETURNS = re.compile(rb"\r+\n")
_UNFINISHED_CHARACTER = re.compile(rb"[\xc0-\xff][\x80-\xbf]{0,3}\Z")


class LineAssembler:
    def __init__(self) -> None:
        self.pending = b""

    @property
    def is_progress(self) -> bool:
        return b"\r" in self.pending[:-1]

    @property
    def shown(self) -> bytes:
        """The unfinished line as a terminal would show it."""
        return self.pending.strip(b"\r")

    def feed(self, data: bytes) -> bytes:
        """Returns whole lines, or a piece of one that has grown too long to hold."""
        # A nested tqdm bar goes up a line and down again for each update.
        text = (self.pending + data).replace(b"\x1b[A\n", b"\r")
        cut = text.rfind(b"\n") + 1
        whole, self.pending = text[:cut], text[cut:]
        if b"\r" in whole:
            whole = _TRAILING_RETURNS.sub(b"\n", _OVERWRITTEN.sub(b"", whole))
        if b"\r" in self.pending:
            self.pending = _OVERWRITTEN.sub(b"\r", self.pending)
        if len(self.pending) > LONGEST_LINE:
            tail = _UNFINISHED_CHARACTER.search(self.pending, len(self.pending) - 4)
            cut = tail.start() if tail else len(self.pending)
            whole, self.pending = whole + self.pending[:cut], self.pending[cut:]
        return whole

    def finish(self) -> bytes:
        rest, self.pending = self.shown, b""
        return rest + b"\n" if rest else b""
