"""The launcher's side of `--stdin`: one piece at a time, so that a worker which does not read holds the source up."""

import asyncio
import os
import select
import time
from collections.abc import Callable

from launcher import protocol as p
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.protocol.channel import Lane
from launcher.supervisor.attempt import Attempt

_STDIN = 0
_PIECE_BYTES = 64 << 10
_PAUSE = 0.1


async def pass_stdin_on(current: Callable[[], Attempt | None]) -> None:
    """After a restart, rank 0 goes on from what has not been sent yet."""
    ended: Attempt | None = None
    while True:
        attempt = current()
        # pdb reads the same terminal.
        if attempt is None or attempt is ended or attempt.state.causes or attempt.prompts.ranks:
            await asyncio.sleep(_PAUSE)
        elif (data := await in_thread(_read)) is not None:
            await attempt.links[0].submit(p.Input(), data, Lane.BULK, timeout=float("inf"))
            ended = ended if data else attempt


def _read() -> bytes | None:
    """None if nothing has come for a moment."""
    with debuglog.suppress(OSError):
        is_readable = select.select([_STDIN], [], [], _PAUSE)[0]
        # Reading a terminal from the background would suspend the launcher.
        if is_readable and os.isatty(_STDIN) and os.tcgetpgrp(_STDIN) != os.getpgrp():
            time.sleep(_PAUSE)
            return None
        if is_readable:
            return os.read(_STDIN, _PIECE_BYTES)
        return None
    return b""
