"""Files as people save them, and mistakes that point into them."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from launcher import wording
from launcher.errors import Refused

MAX_FILE_BYTES = 1 << 20
_MOST_MISTAKES_SHOWN = 100
_SHOWN_COLUMNS = 100


class Place(NamedTuple):
    file: str
    line: int
    column: int
    text: str

    def at(self, offset: int) -> "Place":
        return Place(self.file, self.line, offset + 1, self.text)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"

    def excerpt(self) -> str:
        """The line, and a caret under the column."""
        start = max(0, self.column - 1 - _SHOWN_COLUMNS // 2) if len(self.text) > _SHOWN_COLUMNS else 0
        shown = "".join(
            c if c.isprintable() else " " if c.isspace() else "?" for c in self.text[start:][:200]
        )
        before = shown[: self.column - 1 - start]
        width = sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in before)
        return f"    {wording.clip(shown, _SHOWN_COLUMNS).rstrip()}\n    {' ' * width}^"


class Mistake(NamedTuple):
    place: Place | None
    problem: str
    remedy: str

    def __str__(self) -> str:
        if self.place is None:
            return f"{self.problem}\n  {self.remedy}"
        excerpt = f"{self.place.excerpt()}\n" if self.place.text else ""
        return f"{self.place}: {self.problem}\n{excerpt}  {self.remedy}"


def refuse_if_any(mistakes: Sequence[Mistake]) -> None:
    if not mistakes:
        return
    # A line with a host range makes the same mistake once for each host.
    distinct = {
        (mistake.place, mistake.remedy if mistake.place else mistake): mistake for mistake in mistakes
    }
    ordered = sorted(distinct.values(), key=lambda m: (m.place.line, m.place.column) if m.place else (0, 0))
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
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Refused(f"cannot read the {kind} {path}: {error.strerror}\n  Check its path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise Refused(
            f"{path} is larger than 1 MiB, the limit for a {kind}\n  Check that it is the right file."
        )
    return decode(data, path)
