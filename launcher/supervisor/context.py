"""What a launcher has before it has a supervisor: the run's id, its folder, a voice and the pool of hosts.

Little is imported here, so that the hosts can start their agents while the launcher loads the rest of itself.
"""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from launcher.common import debuglog
from launcher.output.console import Console
from launcher.planning.assign import check_size
from launcher.planning.hosts import Host
from launcher.record.recorder import Recorder
from launcher.supervisor.announcer import Announcer
from launcher.supervisor.hosts import pinned
from launcher.supervisor.options import Options, RunSpec
from launcher.supervisor.pool import HostPool


@dataclass(frozen=True)
class RunContext:
    spec: RunSpec
    console: Console
    recorder: Recorder
    announcer: Announcer
    pool: HostPool


def open_context(options: Options, console: Console, taken_over: RunSpec | None = None) -> RunContext:
    """Makes or reopens the run's folder. To be called inside a running event loop."""
    spec = taken_over or RunSpec(os.urandom(5).hex(), time.time(), options)
    loop = asyncio.get_running_loop()

    def warn(text: str) -> None:
        loop.call_soon_threadsafe(console.say, text, "warning")

    def show_debug_line(text: str) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(console.say, f"debug: {text}")

    if options.verbose:
        debuglog.show_with(show_debug_line)
    recorder = Recorder(spec.run_id, options.run_dir, options.listed, warn, resumes=bool(taken_over))
    announcer = Announcer(console, recorder)
    return RunContext(spec, console, recorder, announcer, HostPool(spec.run_id, spec.options, announcer.say))


class NewRun:
    """Reads a new run's hosts, and starts their agents in the background."""

    def __init__(self, context: RunContext, load_hosts: Callable[[], list[Host]]) -> None:
        self.spec = context.spec
        self.hosts: list[Host] = []
        self.spares: list[Host] = []
        self._pool = context.pool
        self.connecting = asyncio.create_task(self._connect(load_hosts))

    async def _connect(self, load_hosts: Callable[[], list[Host]]) -> None:
        listed = load_hosts()
        # Read once: the working folder may hang or vanish while the job runs.
        self.spec = dataclasses.replace(self.spec, options=pinned(self.spec.options))
        self._pool.options = dataclasses.replace(self.spec.options, exports=None)
        hosts = [host for host in listed if not host.spare]
        check_size(hosts, self.spec.options.rules)
        self.hosts, self.spares = hosts, [host for host in listed if host.spare]
        await self._pool.connect(hosts)
