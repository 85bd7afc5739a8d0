"""Files as people save them, and mistakes that point into them."""

import json
import os
import re
import select
import time
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from launcher import wording
from launcher.errors import Refused

MAX_FILE_BYTES = 1 << 20
_MOST_MISTAKES_SHOWN = 100
_SHOWN_COLUMNS = 100
_INHERITED_STREAM = re.compile(r"/dev/stdin|/dev/fd/\d+|/proc/self/fd/\d+")
_COMMAND_WAIT = 600.0  # for the command behind `<(...)` or `|`, which may be slow or ask for a password
_PIPE_WAIT = 3.0  # for a named pipe or a device, to which nothing may ever write


class Position(NamedTuple):
    """A line and column in an input file, both counted from 1, with the text of that line."""

    file: str
    line: int
    column: int
    text: str

    def at(self, offset: int) -> "Position":
        return Position(self.file, self.line, offset + 1, self.text)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, and a caret under the column."""
        start = 0
        if len(self.text) > _SHOWN_COLUMNS:
            start = max(0, self.column - 1 - _SHOWN_COLUMNS // 2)
        shown = "".join(map(_printable, self.text[start:][:200]))
        before = shown[: self.column - 1 - start]
        width = sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in before)
        return f"    {wording.clip(shown, _SHOWN_COLUMNS).rstrip()}\n    {' ' * width}^"


class Mistake(NamedTuple):
    """An error in the user's input: where it is, what is wrong, and how to fix it."""

    position: Position | None
    problem: str
    remedy: str

    def __str__(self) -> str:
        if self.position is None:
            return f"{self.problem}\n  {self.remedy}"
        excerpt = ""
        if self.position.text:
            excerpt = f"{self.position.excerpt()}\n"
        return f"{self.position}: {self.problem}\n{excerpt}  {self.remedy}"


def refuse_if_any(mistakes: Sequence[Mistake]) -> None:
    if not mistakes:
        return
    # A line with a host range makes the same mistake once for each host.
    distinct = {
        (mistake.position, mistake.remedy if mistake.position else mistake): mistake for mistake in mistakes
    }
    ordered = sorted(distinct.values(), key=_line_and_column)
    shown = [str(mistake) for mistake in ordered[:_MOST_MISTAKES_SHOWN]]
    if len(ordered) > len(shown):
        shown.append(f"... and {wording.count(len(ordered) - len(shown), 'more mistake')}")
    raise Refused("\n".join(shown))


def decode(data: bytes, file: str = "the file") -> str:
    """Reads UTF-8, UTF-16 or UTF-32. Bytes that are not UTF-8 survive as surrogates.

    So a comment may be in any encoding, and a value reaches the workers byte for byte, which a detector that
    guesses among code pages could not promise.
    """
    try:
        return data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeDecodeError as error:
        problem = f"{file} begins as {error.encoding.upper()}, but is damaged near byte {error.start}"
        raise Refused(f"{problem}\n  Save it again, as UTF-8.") from None


def split_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, a form feed or U+2028 inside a comment does not end the comment."""
    return re.split(r"\r\n|\r|\n", text.rstrip("\x1a"))


def read_text(path: str, kind: str) -> str:
    """Reads a file or a pipe, with limits on its size and on the wait. `kind` is what messages call it."""
    if _INHERITED_STREAM.fullmatch(path):
        wait = _COMMAND_WAIT
    else:
        wait = _PIPE_WAIT
    try:
        data = _read_within(path, wait)
    except OSError as error:
        raise Refused(f"cannot read the {kind} {path}: {error.strerror}\n  Check its path.") from None
    except ValueError:
        raise Refused(f"{path!r} is not a path\n  Check the name of the {kind}.") from None
    if data is None:
        raise Refused(
            f"the {kind} {path} is a pipe or a device, and its text did not end within {wait:g} s\n"
            "  Save the text in a plain file, or pass the command that writes it as <(COMMAND)."
        )
    if len(data) > MAX_FILE_BYTES:
        raise Refused(
            f"the {kind} {path} is larger than 1 MiB, which is the limit\n  Check that it is the right file."
        )
    return decode(data, path)


def _read_within(path: str, seconds: float) -> bytes | None:
    """Stops just after the limit on size. None if the time ran out, as it never does for a plain file."""
    # Without O_NONBLOCK, even opening a named pipe waits for a writer.
    with open(
        path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
    ) as file:
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(file, select.POLLIN)
        data = bytearray()
        while len(data) <= MAX_FILE_BYTES:
            if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
                return None
            if (piece := file.read(MAX_FILE_BYTES)) == b"":
                break
            data += piece or b""
    return bytes(data)


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    if character.isspace():
        return " "
    return "?"


def _line_and_column(mistake: Mistake) -> tuple[int, int]:
    if mistake.position is None:
        return 0, 0
    return mistake.position.line, mistake.position.column
