"""`--detach`: the launcher goes on in a session of its own, and the command returns once the workers run."""

import os
import signal
import sys
from collections.abc import Callable

from launcher.cli import terminal
from launcher.common import debuglog
from launcher.diagnosis.outcome import shell_code

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)

Release = Callable[[str], None]
"""Takes the run's id, and lets the command return."""


def detached(launch: Callable[[Release], int]) -> int:
    """Until the release, the launcher writes to our own streams, so start-up looks as it always does."""
    ours, theirs = os.pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    if (pid := os.fork()) == 0:
        os.close(ours)
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)

        def release(run_id: str) -> None:
            os.dup2(null, 1)  # `id=$(launch --detach ...)` waits for the last copy to close
            os.dup2(null, 2)
            with debuglog.suppress(OSError):
                os.write(theirs, run_id.encode())

        return launch(release)
    os.close(theirs)
    for signum in _PASSED_ON:
        signal.signal(signum, lambda signum, _: os.kill(pid, signum))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not (run_id := os.read(ours, 100).decode()):
        return shell_code(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    terminal.say("detached; see `launch logs -f`, `launch status` and `launch stop`")
    if "SLURM_JOB_ID" in os.environ:
        terminal.say("the run ends with the allocation, so end a batch script with `launch wait`", "warning")
    sys.stderr.flush()
    print(run_id)
    return 0
