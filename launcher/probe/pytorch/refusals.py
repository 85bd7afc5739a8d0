"""Noticing that a backend has refused an operation, as it does one on a tensor of the wrong device or shape.

A hooked recorder has numbered the operation by then, and shows it as pending for ever, though no peer will see it.
"""

from __future__ import annotations

import sys

from .. import frames
from ..hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .groups import Groups


def watch(groups: Groups) -> None:
    """torch calls `_get_msg_dict` only to log an operation's exception, so a healthy job pays nothing."""

    def note(_: object) -> None:
        hooked = [each for each in groups.recorders.values() if each.is_hooked]
        if hooked and _is_from_the_backend(sys.exc_info()[1]):
            for recorder in hooked:
                recorder.note_refusal()

    wrap(sys.modules["torch.distributed.c10d_logger"], "_get_msg_dict", before=note)


def _is_from_the_backend(error: BaseException | None) -> bool:
    """Python's own checks come before the recording, and a failed `wait` comes after the operation was issued."""
    trace: Any = error and error.__traceback__
    if trace is None or "incompatible function arguments" in str(error):
        return False
    while trace.tb_next and not frames.is_ours(trace.tb_next.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    frame = trace.tb_frame
    instruction = frames.disassembler().opname[frame.f_code.co_code[trace.tb_lasti]]
    is_in_c10d = frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
    return is_in_c10d and instruction != "RAISE_VARARGS" and not frames.line_uses(frame, "wait")
