"""Running a job from the command line."""

import asyncio
import sys

from launcher.cli import signals
from launcher.cli.detach import Release
from launcher.common import debuglog
from launcher.record.folder import LAUNCHER_ERRORS, private
from launcher.results.report import exit_code_of
from launcher.supervisor.job import Job


async def supervise(job: Job, release: Release | None) -> int:
    """Runs the job with the command line's signals, and returns its exit code."""
    signals.install(job)
    if release is None:
        return exit_code_of(await job.run())
    errors = sys.stderr
    with debuglog.suppress(OSError):
        errors = open(job.folder.file(LAUNCHER_ERRORS), "a", 1, errors="replace", opener=private)  # noqa: SIM115
    running = asyncio.create_task(job.run())
    await asyncio.wait(
        [running, asyncio.create_task(job.started.wait())], return_when=asyncio.FIRST_COMPLETED
    )
    if not running.done():
        await job.announcer.flush()
    if job.started.is_set():
        sys.stderr = errors  # a fault of ours would otherwise leave no trace
        release(job.run_id)
    return exit_code_of(await running)
