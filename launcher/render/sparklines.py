"""The run's pace and memory so far, each as one line of bars."""

from collections.abc import Callable, Mapping
from typing import Any

from launcher import wording
from launcher.diagnosis.history import History, Series

_BARS = 48
_BLOCKS, _PLAIN = "\u2581\u2582\u2583\u2584\u2585\u2586\u2587\u2588", "_.-~=+*#"
_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "steps_per_second": ("steps/s", "{:.3g}".format),
    "memory": ("memory", wording.size),
    "gpu_memory": ("GPU memory", wording.size),
}


def trends_of(history: History) -> dict[str, Any]:
    """The median pace and the largest memory, in points that are `seconds` apart."""
    merged = -(-history.length // _BARS) or 1

    def thinned(measure: str, convert: Callable[[float], float]) -> Series:
        points = history.overall(measure)
        groups = ([each for each in points[n : n + merged] if each] for n in range(0, len(points), merged))
        return [convert(sum(known) / len(known)) if known else None for known in groups]

    return {
        "seconds": history.interval * merged,
        "steps_per_second": thinned("step_seconds", lambda seconds: round(1 / seconds, 4)),
        "memory": thinned("memory", lambda mib: round(mib) << 20),
        "gpu_memory": thinned("gpu_memory", lambda mib: round(mib) << 20),
    }


def sparklines(trends: Mapping[str, Any], has_unicode: bool) -> list[str]:
    """Bars are measured from 0, so a steady job has a flat line."""
    marks, lines = _BLOCKS if has_unicode else _PLAIN, []
    for key, (label, word) in _ROWS.items():
        if known := [each for each in trends[key] if each]:
            bars = "".join(
                marks[round(each / max(known) * (len(marks) - 1))] if each else " " for each in trends[key]
            )
            lines.append(f"{label:<10} {bars}  {word(known[-1])}")
    return lines
