"""Running a job inside someone else's program, which keeps its event loop, its signals and its streams."""

import asyncio
import codecs
import contextlib
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from launcher.common import debuglog
from launcher.options.record import Options
from launcher.output.console import STDERR, STDOUT, Console
from launcher.planning.hosts import Host
from launcher.results.report import Report
from launcher.supervisor.job import Job

T = TypeVar("T")


def on_own_thread(work: Coroutine[Any, Any, T], interrupt: Callable[[], object] | None = None) -> T:
    """Whatever interrupts the caller is passed on as `interrupt`, and raised once the work has wound down."""
    outcome: list[tuple[Any, BaseException | None]] = []
    running: list[asyncio.Task[Any]] = []
    begun = threading.Event()
    done = threading.Event()

    async def main() -> T:
        running.append(asyncio.ensure_future(work))
        asyncio.get_running_loop().call_soon(begun.set)
        result: T = await running[0]
        return result

    def body() -> None:
        try:
            outcome.append((asyncio.run(main()), None))
        except BaseException as error:
            outcome.append((None, error))
        begun.set()
        done.set()

    threading.Thread(target=body, name="launcher", daemon=True).start()
    interruption: BaseException | None = None
    while not done.is_set():
        try:
            done.wait()
        except BaseException as error:
            interruption = interruption or error
            begun.wait()
            with debuglog.suppress(RuntimeError, IndexError):  # it has ended already
                running[0].get_loop().call_soon_threadsafe(interrupt or running[0].cancel)
    result, failure = outcome[0]
    if raised := interruption or failure:
        raise raised
    return result  # type: ignore[no-any-return]


def python_streams() -> Callable[[int, bytes], None]:
    """A notebook's or pytest's streams take text, and have no file descriptor that leads to the reader."""
    streams = {STDOUT: sys.stdout, STDERR: sys.stderr}
    decoders = {fd: codecs.getincrementaldecoder("utf-8")("replace") for fd in streams}

    def write(fd: int, data: bytes) -> None:
        streams[fd].write(decoders[fd].decode(data))
        streams[fd].flush()

    return write


def run_embedded(
    options: Options,
    load_hosts: Callable[[], list[Host]],
    write: Callable[[int, bytes], None],
    companion: Callable[[Job], Awaitable[None]] | None = None,
) -> tuple[Report, Job]:
    """Returns the report. `companion` runs beside the job for as long as that lasts."""
    jobs: list[Job] = []

    async def work() -> Report:
        with contextlib.closing(Console(write)) as console:
            jobs.append(Job.new(options, load_hosts, console))
            beside = None
            if companion:
                beside = asyncio.ensure_future(companion(jobs[0]))
            try:
                return await jobs[0].run()
            finally:
                if beside:
                    beside.cancel()

    def interrupt() -> None:
        for job in jobs:
            job.interrupt(signal.SIGINT)

    return on_own_thread(work(), interrupt), jobs[0]
