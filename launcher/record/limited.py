"""Running a function in a child process with limits, for input that may crash or exhaust its reader."""

import os
import pickle
import resource
import signal
from collections.abc import Callable
from typing import TypeVar

import psutil

T = TypeVar("T")


class LimitExceeded(Exception):
    """The child crashed, raised, or ran out of memory or time."""


def call_with_limits(function: Callable[[], T], memory: int, cpu_seconds: float) -> T:
    """`memory` is in bytes, on top of what this process has. The result must be picklable."""
    address_space = psutil.Process().memory_info().vms + memory
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if our parent left it ignored, no status could be read
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.close(reader)
            _limit_this_process(address_space, cpu_seconds)
            with open(writer, "wb") as pipe:
                pickle.dump(function(), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    if os.waitpid(pid, 0)[1] != 0 or not answer:
        raise LimitExceeded
    result: T = pickle.loads(answer)
    return result


def _limit_this_process(address_space: int, cpu_seconds: float) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if soft == resource.RLIM_INFINITY or address_space < soft:
        resource.setrlimit(resource.RLIMIT_AS, (address_space, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The kernel acts on these signals. A handler in Python would never run during a long call in C.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
