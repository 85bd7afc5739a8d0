"""`--each FILE`: one task's arguments on each line, quoted as in a shell."""

import re
import shlex

from launcher.spec.entry import MAX_WORKERS
from launcher.spec.text import Mistake, Position, refuse_if_any, split_lines

# A comment starts at a word's beginning, so `color=#fff` and `a#b` hold none.
_BEFORE_COMMENT = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|(?<=\S)#|[^#])*""")


def parse_tasks(text: str, file: str) -> tuple[tuple[str, ...], ...]:
    tasks = []
    mistakes = []
    for number, line in enumerate(split_lines(text), 1):
        line = re.sub("[\u00a0\udca0]", " ", line.lstrip("\ufeff"))
        try:
            if "\x00" in line:
                raise ValueError("this line holds NUL bytes")
            if words := shlex.split(next(_BEFORE_COMMENT.finditer(line))[0]):
                tasks.append(tuple(words))
        except ValueError as error:
            remedy = "Write each task's arguments on one line, as in a shell."
            mistakes.append(Mistake(Position(file, number, len(line), line), str(error).lower(), remedy))
    if not mistakes and not 0 < len(tasks) <= MAX_WORKERS:
        mistakes.append(
            Mistake(None, f"{file} has {len(tasks):,} tasks", f"It needs from 1 to {MAX_WORKERS:,}.")
        )
    refuse_if_any(mistakes)
    return tuple(tasks)
