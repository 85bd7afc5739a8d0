"""Output of the commands that only report."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from launcher import wording
from launcher.output.console import STDERR, STDOUT, announcement, terminal_width, wants_colour

if TYPE_CHECKING:
    from rich.table import Table


def say(text: str, level: str = "") -> None:
    sys.stderr.write(announcement(text, level, wants_colour(STDERR), terminal_width(STDERR)))


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    text, width = wording.printable(text), terminal_width(STDOUT)
    print((wording.wrap(text, width) if width else text).encode(encoding, "replace").decode(encoding))


def show_json(document: dict[str, Any]) -> None:
    print(json.dumps({"format": 1, **document}, indent=1))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], wrap: bool = False) -> "Table":
    """Cells are never read as markup. Only the last column gives way, and empty columns are left out."""
    from rich.table import Table
    from rich.text import Text

    cells = [["" if cell is None else wording.printable(str(cell)) for cell in row] for row in rows]
    kept = [column for column in range(len(headings)) if any(row[column] for row in cells)]
    result = Table(box=None, pad_edge=False, header_style="bold")
    for column in kept:
        result.add_column(
            headings[column], no_wrap=column != kept[-1], overflow="fold" if wrap else "ellipsis"
        )
    for row in cells:
        result.add_row(*(Text(row[c] if wrap else row[c].replace("\n", " "), no_wrap=not wrap) for c in kept))
    return result


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], wrap: bool = False) -> None:
    from rich.console import Console

    colour = wants_colour(STDOUT)
    console = Console(force_terminal=colour, highlight=False, width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table(headings, rows, wrap))
    for line in captured.get().splitlines():
        print(line.rstrip())
