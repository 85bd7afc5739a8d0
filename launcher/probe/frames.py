"""Reading stacks. `sys._current_frames` is the one way that does not crash a busy worker."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` takes longer to import than the whole probe
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

    Frame = tuple[str, int, str, bool]
    """File, line, function, and whether it is the user's own code."""

MOST_FRAMES = 32
_OURS = os.path.dirname(__file__) + os.sep
_LIBRARY_ROOTS = (os.path.dirname(os.__file__) + os.sep, _OURS, "<frozen ")


def is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARY_ROOTS) or "/site-packages/" in file or "/dist-packages/" in file)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_OURS):
            yield frame
        frame = frame.f_back


def in_libraries(frame: FrameType | None) -> list[FrameType]:
    """The frames below the user's innermost one, innermost first."""
    found = []
    for each in outwards(frame):
        if is_users(each.f_code.co_filename):
            break
        found.append(each)
    return found


def describe(frame: FrameType, line: int | None = None) -> Frame:
    file = frame.f_code.co_filename
    return file, line or frame.f_lineno or 0, frame.f_code.co_name, is_users(file)


def shortened(frames: list[Frame]) -> list[Frame]:
    """Keeps the user's innermost frame, however deep the library's calls go."""
    kept = frames[:MOST_FRAMES]
    if not any(frame[3] for frame in kept):
        kept += [frame for frame in frames if frame[3]][:1]
    return kept


def stack(frame: FrameType | None) -> list[Frame]:
    return shortened([describe(each) for each in outwards(frame)])


def location(frame: FrameType | None) -> Frame | None:
    """The user's innermost frame; for code that is all installed, the innermost outside torch."""
    fallback = None
    for each in outwards(frame):
        file = each.f_code.co_filename
        if is_users(file):
            return describe(each)
        if fallback is None and "-packages/" in file and "/torch/" not in file:
            fallback = each
    return fallback and describe(fallback)


def source_line(frame: FrameType) -> str:
    linecache = sys.modules.get("linecache")  # importing from this thread could deadlock a fork
    return str(linecache.getline(frame.f_code.co_filename, frame.f_lineno)) if linecache else ""


def thread_state(ctypes: Any) -> int:
    """The address from which this thread's stack can be read by another process."""
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())
