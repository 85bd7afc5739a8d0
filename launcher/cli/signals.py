"""What the command-line launcher does with signals."""

import asyncio
import os
import signal

from launcher.supervisor.job import Job


def install(job: Job) -> None:
    loop = asyncio.get_running_loop()
    job.note_signal_handlers()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
        loop.add_signal_handler(signum, job.interrupt, signum)
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        loop.add_signal_handler(signum, job.forward, signum)
    loop.add_signal_handler(signal.SIGHUP, lambda: None)  # a closed terminal is no reason to lose a job
    # The kernel would discard the signal for a launcher that leads a session of its own.
    loop.add_signal_handler(signal.SIGTSTP, os.kill, os.getpid(), signal.SIGSTOP)
