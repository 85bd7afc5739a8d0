"""Starting a process without waiting for its program, which may be on a mount that hangs."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable

from launcher.agent import system

_PATIENCE = 0.25
# These versions keep the GIL until a vfork's child has loaded its program. With any `preexec_fn` they fork instead.
_BEFORE_EXEC = os.getpid if (3, 10) <= sys.version_info < (3, 11, 4) else None


def spawn(
    argv: list[str],
    env: dict[str, str],
    fds: tuple[int, int, int],
    on_late_failure: Callable[[int, Exception], None],
) -> int:
    """Returns the pid of a process in a session of its own, which the caller must reap. Raises what `Popen` does.

    If the program is slow to load, the pid is returned before that. Should it then fail, `on_late_failure` is called
    from another thread with the pid and the error.
    """
    outcome: list[int | Exception] = []
    handing_over = threading.Lock()

    def start() -> None:
        stdin, stdout, stderr = fds
        try:
            child = subprocess.Popen(
                argv,
                env=env,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=_BEFORE_EXEC,
            )
            child.returncode = 0  # Popen must not try to reap it
            outcome.append(child.pid)
        except Exception as error:
            with handing_over:
                outcome.append(error)
            if isinstance(pid := outcome[0], int):
                on_late_failure(pid, error)

    thread = threading.Thread(target=start, daemon=True)
    thread.start()
    while not outcome:
        thread.join(_PATIENCE)
        with handing_over:
            if not outcome:  # a kernel without this file makes us wait for the program
                outcome += map(int, system.read(f"/proc/self/task/{thread.native_id}/children").split())
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]
