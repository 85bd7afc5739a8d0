"""The debug log, which `--verbose` shows. Every exception that is passed over goes into it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import TracebackType

_REPEATS_LOGGED = 8  # from one location; after that, at each doubling

_sink: Callable[[str], None] | None = None
_repeats: dict[str, int] = {}


def show_with(sink: Callable[[str], None] | None) -> None:
    """Sends this process's debug log to `sink`, which may be called from any thread."""
    global _sink
    _sink = sink


def debug(text: str) -> None:
    if _sink:
        _sink(text)


def passed_over() -> None:
    """Logs the exception that is being handled, with the location that caught it."""
    _, error, trace = sys.exc_info()
    _log(error, trace)


class suppress:
    """Like `contextlib.suppress`, and logs what it suppressed."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, self._kinds):
            return False
        _log(error, trace)
        return True


def _log(error: BaseException | None, trace: TracebackType | None) -> None:
    if _sink and trace:
        location = f"{os.path.basename(trace.tb_frame.f_code.co_filename)}:{trace.tb_lineno}"
        _repeats[location] = count = _repeats.get(location, 0) + 1
        if count <= _REPEATS_LOGGED or count & (count - 1) == 0:
            if count > _REPEATS_LOGGED:
                times = f" ({count} times so far)"
            else:
                times = ""
            _sink(f"{location}: passed over {type(error).__name__}: {error}{times}")
