"""Output of the commands that only report."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

from launcher import wording
from launcher.common import debuglog
from launcher.errors import LaunchError
from launcher.output.console import STDERR, STDOUT, announcement, terminal_width, wants_colour
from launcher.render.table import clip, table

_HOME = "\x1b[H"
_ERASE_LINE = "\x1b[K"
_ERASE_BELOW = "\x1b[J"
_BOLD = "\x1b[1m"
_PLAIN = "\x1b[0m"
_WIDTH_OF_A_FILE = 1000


def say(text: str, level: str = "") -> None:
    """Writes to stderr. If that fails, the command still does its work and keeps its exit code."""
    try:
        sys.stderr.write(announcement(text, level, wants_colour(STDERR), terminal_width(STDERR)))
        sys.stderr.flush()
    except OSError:
        _discard(sys.stderr)


def put(text: str) -> None:
    """Writes to stdout. Raises BrokenPipeError once the reader has gone, which ends a command such as `--watch`."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise
        raise LaunchError(f"cannot write to stdout: {error.strerror}\n  Send it elsewhere.") from None


def _put_result(text: str) -> None:
    """Writes to stdout. If the reader has gone, the command still does its work and keeps its exit code."""
    with debuglog.suppress(BrokenPipeError):
        put(text)


def _discard(stream: TextIO) -> None:
    """Sends what the stream still holds, and all that follows, to /dev/null."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


def has_unicode() -> bool:
    return (sys.stdout.encoding or "").lower().startswith("utf")


def redraw(lines: Iterable[str]) -> None:
    """Replaces what the screen shows."""
    put(_HOME + "".join(f"{line}{_ERASE_LINE}\n" for line in lines) + _ERASE_BELOW)


def fitted(text: str) -> str:
    text = wording.printable(text)
    width = terminal_width(STDOUT)
    if width:
        return wording.wrap(text, width)
    return text


def show(text: str) -> None:
    _put_result(fitted(text) + "\n")


def show_json(document: Mapping[str, object], one_line: bool = False) -> None:
    """`one_line` is for a stream of documents, which ends when its reader has gone."""
    document = {"format": 1, **document}
    if one_line:
        put(json.dumps(document) + "\n")
    else:
        _put_result(json.dumps(document, indent=1) + "\n")


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], wrap: bool = False) -> None:
    """Lines that are too long for the terminal are cut. With `wrap`, their last column is folded."""
    cells = [
        ["" if cell is None else wording.printable(str(cell)).expandtabs(1) for cell in row] for row in rows
    ]
    width = terminal_width(STDOUT) or _WIDTH_OF_A_FILE
    lines = table(headings, cells, fold_at=width if wrap else None)
    if not wrap:
        lines = [clip(line, width) for line in lines]
    if wants_colour(STDOUT):
        lines[0] = f"{_BOLD}{lines[0]}{_PLAIN}"
    _put_result("".join(f"{line}\n" for line in lines))
