"""Small pieces of phrasing that many messages share."""

import math
import re
import signal
import textwrap
from collections.abc import Iterable, Sequence

from launcher.common import debuglog

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?)")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from a file, a host or a worker, made unable to move the cursor or restyle the terminal."""
    return _UNPRINTABLE.sub("\ufffd", _ESCAPE_SEQUENCE.sub("", text))


def wrap(text: str, width: int) -> str:
    """Breaks long lines between words. Quoted code, and commands that are meant to be pasted, stay whole."""
    lines = []
    for line in text.split("\n"):
        if len(line) <= width or re.match(r" *\| |    \S*[:^]|.*: launch (cleanup|watch) ", line):
            lines.append(line)
            continue
        indent = " " * (len(line) - len(line.lstrip()) + 4)
        lines += textwrap.wrap(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )
    return "\n".join(lines)


def count(number: int, noun: str, plural: str = "") -> str:
    """`1 host` or `1,024 hosts`. Give `plural` where it is not the noun with an s."""
    if number == 1:
        return f"1 {noun}"
    plural = plural or f"{noun}s"
    return f"{number:,} {plural}"


def spans(numbers: Iterable[int]) -> str:
    """`0-3, 6` for 0, 1, 2, 3, 6."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return some([str(low) if low == high else f"{low}-{high}" for low, high in runs], 12)


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-3, 6`."""
    distinct = set(numbers)
    noun = "rank" if len(distinct) == 1 else "ranks"
    return f"{noun} {spans(distinct)}"


def some(names: Sequence[str], most: int = 6) -> str:
    """Lists the first names, and counts the rest: `a, b and 5 more`."""
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown} and {len(names) - most:,} more"


def headline(message: str) -> str:
    """The first line of a finding or a verdict. Each is written so that this line can stand alone."""
    return message.partition("\n")[0]


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    if seconds < 172800:
        return f"{round(seconds / 3600, 1):g} h"
    return f"{seconds / 86400:.0f} days"


def size(n_bytes: float) -> str:
    if n_bytes >= 1 << 30:
        return f"{n_bytes / (1 << 30):.1f} GiB"
    if n_bytes >= 1 << 20:
        return f"{n_bytes / (1 << 20):.0f} MiB"
    return f"{math.ceil(n_bytes / 1024)} KiB"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        debuglog.passed_over()
        return f"signal {number}"
