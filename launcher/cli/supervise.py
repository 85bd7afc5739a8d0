"""Running a job from the command line."""

import asyncio

from launcher.cli.detach import Release
from launcher.supervisor import signals
from launcher.supervisor.job import Job


async def supervise(job: Job, release: Release | None) -> int:
    """Runs the job with the command line's signals, and returns its exit code."""
    signals.install(job)
    if release is None:
        return int((await job.run())["exit_code"])
    running = asyncio.create_task(job.run())
    await asyncio.wait(
        [running, asyncio.create_task(job.started.wait())], return_when=asyncio.FIRST_COMPLETED
    )
    if not running.done():
        await job.announcer.flush()
    if job.started.is_set():
        release(job.run_id)
    return int((await running)["exit_code"])
