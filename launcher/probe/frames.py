"""Describing stacks, and telling the user's frames from those of libraries and from ours."""

from __future__ import annotations

import os
import sys

from . import live
from .imports import PrivateImports

TYPE_CHECKING = False  # `typing` takes longer to import than the whole probe
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import CodeType, FrameType
    from typing import Any

    from launcher.common.reports import Frame as Frame

    from .live import FrameCopy

MOST_FRAMES = 32
# In a worker, our modules' code is filed under the first name (see site/sitecustomize.py).
_OURS = ("<launch probe", os.path.dirname(sys.modules[__name__].__spec__.origin) + os.sep)  # type: ignore
_LIBRARY_ROOTS = (os.path.dirname(os.__file__) + os.sep, *_OURS, "<frozen ")
_MOST_CODES_KEPT = 256
_lines_using: dict[tuple[CodeType, str], set[int]] = {}
_dis: Any = None


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARY_ROOTS) or "/site-packages/" in file or "/dist-packages/" in file)


def outwards(frame: FrameCopy | None) -> Iterator[FrameCopy]:
    return (each for each in live.with_callers(frame) if not is_ours(each.f_code.co_filename))


def has_users(frame: FrameCopy | None) -> bool:
    """Whether the user's code is anywhere on this stack."""
    return any(is_users(each.f_code.co_filename) for each in outwards(frame))


def in_libraries(frame: FrameCopy | None) -> list[FrameCopy]:
    """The frames below the user's innermost one, innermost first."""
    found = []
    for each in outwards(frame):
        if is_users(each.f_code.co_filename):
            break
        found.append(each)
    return found


def describe(frame: FrameCopy | FrameType, line: int | None = None) -> Frame:
    file = frame.f_code.co_filename
    return file, line or frame.f_lineno or 0, frame.f_code.co_name, is_users(file)


def shortened(frames: list[Frame]) -> list[Frame]:
    """Keeps the user's innermost frame, however deep the library's calls go."""
    kept = frames[:MOST_FRAMES]
    if not any(frame[3] for frame in kept):
        kept += [frame for frame in frames if frame[3]][:1]
    return kept


def stack(frame: FrameCopy | None) -> list[Frame]:
    return shortened([describe(each) for each in outwards(frame)])


def location(frame: FrameCopy | None) -> Frame | None:
    """The user's innermost frame; for code that is all installed, the innermost outside torch."""
    fallback = None
    for each in outwards(frame):
        file = each.f_code.co_filename
        if is_users(file):
            return describe(each)
        if fallback is None and "-packages/" in file and "/torch/" not in file:
            fallback = each
    return describe(fallback) if fallback else None


def is_importing(frame: FrameCopy | None) -> bool:
    """Whether the thread is in a library's import. A script that trains as it is imported does not count."""
    return any(each.f_code.co_filename.startswith("<frozen importlib") for each in in_libraries(frame))


def caller(frame: FrameCopy) -> FrameCopy | None:
    return next(outwards(frame.f_back), None)


def line_uses(frame: FrameCopy, name: str) -> bool:
    """Whether the frame's current line uses that name. Reading its source would open a file in the worker."""
    code = frame.f_code
    if name not in code.co_names:
        return False
    if (code, name) not in _lines_using:
        if len(_lines_using) >= _MOST_CODES_KEPT:
            _lines_using.clear()
        dis = disassembler()
        starts = dict(dis.findlinestarts(code))
        line = 0
        lines = set()
        for instruction in dis.get_instructions(code):
            line = starts.get(instruction.offset) or line
            if instruction.opcode in dis.hasname and instruction.argval == name:
                lines.add(line)
        _lines_using[code, name] = lines
    return frame.f_lineno in _lines_using[code, name]


def disassembler() -> Any:
    """The `dis` module. It takes a third as long to import as the whole probe, and most scripts load it anyway."""
    global _dis
    if _dis is None:
        with PrivateImports(leave=True):
            import dis
        _dis = dis
    return _dis


def thread_state(ctypes: Any) -> int:
    """The address from which this thread's stack can be read by another process."""
    return int(ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", ctypes.pythonapi))())
