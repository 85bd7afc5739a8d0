"""Tables and bars in plain text. Widths are counted in a terminal's cells, of which a wide character takes two."""

import unicodedata
from collections.abc import Iterable, Sequence

_GAP = "  "
_ELLIPSIS = "..."
_NARROWEST_FOLD = 10


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], fold_at: int | None = None) -> list[str]:
    """Returns the line of headings, and then the rows.

    A cell that is None shows as a dash, and a column in which no row has anything is left out. Each row takes one
    line, unless `fold_at` is given. Then a cell may have several lines, and the last column is folded to end there.
    """
    given = list(rows)
    kept = [column for column in range(len(headings)) if any(row[column] not in (None, "") for row in given)]
    cells = [
        ["-" if row[column] is None else str(row[column]) for column in kept] for row in (headings, *given)
    ]
    if fold_at is None:
        cells = [[cell.replace("\n", " ") for cell in row] for row in cells]
    elif kept:
        cells = _folded(cells, fold_at)
    widths = [max(map(width_of, column)) for column in zip(*cells, strict=True)]
    return [line(row, widths) for row in cells]


def line(cells: Sequence[str], widths: Sequence[int], gap: str = _GAP) -> str:
    """One line of a table whose widths are known. A cell that is too wide pushes the others aside."""
    return gap.join(pad(cell, width) for cell, width in zip(cells, widths, strict=True)).rstrip()


def bar(share: float, width: int, marks: str = "#.") -> str:
    """A bar that is filled to this share. `marks` has the character for the filled part, and that for the rest."""
    filled = min(width, max(0, round(share * width)))
    return marks[0] * filled + marks[1] * (width - filled)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(map(_width_of_character, text))


def pad(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def clip(text: str, width: int) -> str:
    """Cuts the text to this width, and marks the cut with dots."""
    if width_of(text) <= width:
        return text
    return _start_of(text, width - len(_ELLIPSIS)) + _ELLIPSIS


def _width_of_character(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):  # accents and joiners take no cell of their own
        return 0
    return 2 if unicodedata.east_asian_width(character) in ("W", "F") else 1


def _start_of(text: str, width: int) -> str:
    """As much of the text as fits."""
    taken = 0
    for index, character in enumerate(text):
        taken += _width_of_character(character)
        if taken > width:
            return text[:index]
    return text


def _folded(rows: list[list[str]], width: int) -> list[list[str]]:
    """Makes a row of each line of the rows' cells."""
    split = [[cell.split("\n") for cell in row] for row in rows]
    columns = list(zip(*split, strict=True))
    taken = sum(
        max(width_of(text) for cell in column for text in cell) + len(_GAP) for column in columns[:-1]
    )
    room = max(_NARROWEST_FOLD, width - taken)
    lines = []
    for *others, last in split:
        row = [*others, [piece for text in last for piece in _fold(text, room)]]
        for number in range(max(map(len, row))):
            lines.append([cell[number] if number < len(cell) else "" for cell in row])
    return lines


def _fold(text: str, width: int) -> list[str]:
    """Breaks the text between words, or inside a word that is too long for a line."""
    pieces = []
    while width_of(text) > width:
        piece = _start_of(text, width + 1).rpartition(" ")[0] or _start_of(text, width)
        pieces.append(piece)
        text = text[len(piece) :].lstrip()
    return [*pieces, text]
