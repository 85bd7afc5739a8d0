"""The run's pace and memory so far, each as one line of bars."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from launcher import wording
from launcher.diagnosis.history import History, Series

_BARS = 48
_BLOCKS = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588"
_PLAIN = "_.-~=+*#"
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "steps_per_second": ("steps/s", "{:.3g}".format),
    "memory": ("memory", wording.size),
    "gpu_memory": ("GPU memory", wording.size),
}


def trends_of(history: History) -> dict[str, Any]:
    """The median pace and the largest memory, in points that are `seconds` apart."""
    merged = max(1, math.ceil(history.length / _BARS))

    def thinned(measure: str, convert: Callable[[float], float]) -> Series:
        points = history.overall(measure)
        series: Series = []
        for start in range(0, len(points), merged):
            known = [each for each in points[start : start + merged] if each]
            series.append(convert(sum(known) / len(known)) if known else None)
        return series

    return {
        "seconds": history.interval * merged,
        "steps_per_second": thinned("step_seconds", lambda seconds: round(1 / seconds, 4)),
        "memory": thinned("memory", lambda mib: round(mib) << 20),
        "gpu_memory": thinned("gpu_memory", lambda mib: round(mib) << 20),
    }


def sparklines(trends: Mapping[str, Any], has_unicode: bool) -> list[str]:
    """Draws one line for each trend. Bars are measured from 0, so a steady job has a flat line."""
    marks = _BLOCKS if has_unicode else _PLAIN
    lines = []
    for key, (label, word) in _ROWS.items():
        known = [each for each in trends[key] if each]
        if not known:
            continue
        bars = ""
        for value in trends[key]:
            if value:
                bars += marks[round(value / max(known) * (len(marks) - 1))]
            else:
                bars += " "
        lines.append(f"{label:<10} {bars}  {word(known[-1])}")
    return lines
