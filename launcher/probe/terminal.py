"""Sending a worker's breakpoints to the launcher's terminal."""

from __future__ import annotations

import os
import sys

from . import frames, live
from .hooks import replace, wrap
from .imports import PrivateImports, after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def lend_to_debuggers(path: str, rank: int) -> None:
    """`breakpoint()` calls `pdb.set_trace` too, unless PYTHONBREAKPOINT names another function."""

    def set_trace(*, header: str | None = None, **_: Any) -> None:
        with PrivateImports():
            from . import debugger

        debugger.enter(path, rank, sys._getframe(1), header)

    def before_prompt(args: tuple[Any, ...]) -> None:
        """`torch.distributed.breakpoint()` and `pdb.post_mortem()` make a pdb of their own."""
        if not _would_find_no_input(args[0]):
            return
        with PrivateImports():
            from . import debugger

        file, line, *_ = frames.location(live.own_frame()) or ("?", 0)
        debugger.adopt(args[0], path, rank, f"{os.path.basename(file)}:{line}")

    def hook(pdb: Any) -> None:
        replace(pdb, "set_trace", set_trace)
        wrap(pdb.Pdb, "interaction", before=before_prompt)

    after_import({"pdb": hook})


def _would_find_no_input(debugger: Any) -> bool:
    """Not if it has streams or a prompt loop of its own, as remote debuggers and ipdb have."""
    is_plain = debugger.use_rawinput and type(debugger).cmdloop.__module__ == "cmd"
    # Without a terminal it is told to continue, and `python -m pdb` would then rerun the script for ever.
    runs_the_script = any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("pdb", "main")
        for frame in frames.outwards(live.own_frame())
    )
    return (
        is_plain
        and not runs_the_script
        and os.path.samestat(os.fstat(sys.stdin.fileno()), os.stat(os.devnull))
    )
