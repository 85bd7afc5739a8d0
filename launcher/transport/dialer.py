"""Choosing the way to each host, and trying until its agent runs."""

import asyncio
import os
import random
import shlex
from collections.abc import Callable
from typing import NamedTuple

from launcher import wording
from launcher.common.threads import in_thread
from launcher.common.timing import RunningClock
from launcher.common.waiting import within
from launcher.planning.hosts import Host
from launcher.spec.slurm import Allocation
from launcher.transport import head_start, openssh, srun
from launcher.transport.child import Child
from launcher.transport.command import CommandStream, start_command
from launcher.transport.handshake import ENTERING_WRAP, Handshake
from launcher.transport.script import Startup, new_marker, shell_command, startup_script
from launcher.transport.stream import HostError, Stream

_TRIES = 8
_LOGIN_TIMEOUT = 90.0
_SETUP_TIMEOUT = 900.0
_SLOW_START_TIMEOUT = 3600.0
_TICK = 0.5
_LOOK_INTERVAL = 2.0  # a start that is quicker shows none of its output
_STEP, _WRAP = "the Slurm step", "the --wrap command"
_REMEDIES = {
    _STEP: "Check that `srun --overlap hostname` works in this job, with your --srun-args.",
    _WRAP: "Check that it runs the command that follows it, and that it does not wait for input.",
}
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class ConnectOptions(NamedTuple):
    """How hosts are reached."""

    transport: str = "auto"
    ssh_config: str | None = None
    wrap: str | None = None
    srun_args: tuple[str, ...] = ()
    allocation: Allocation | None = None

    def is_allocated(self, host: Host) -> bool:
        """Even this very node is reached with srun, since our own step may hold only a part of it."""
        if self.allocation is None or host.user or host.port or host.name.lower() in LOOPBACK_NAMES:
            return False
        return self.transport == "slurm" or (self.transport == "auto" and host.name in self.allocation.tasks)

    def is_local(self, host: Host) -> bool:
        own = os.uname().nodename.lower()
        names = (*LOOPBACK_NAMES, own, own.partition(".")[0])
        return (
            host.user is None
            and host.port is None
            and host.name.lower() in names
            and not self.is_allocated(host)
        )


class Dialer:
    """Starts our code on one host, as often as it is asked to."""

    def __init__(self, access: ConnectOptions, host: Host, startup: Startup) -> None:
        self.access = access
        self.host = host
        self.startup = startup
        self.is_local = access.is_local(host)
        self.via = ""
        self.awaited = ""
        """Names the Slurm step or the --wrap command while that is being waited for."""
        self.show_output: Callable[[list[str]], None] | None = None
        """Gets the last lines that those have printed. Without it, they have only as long as a login."""

    async def dial(self, startup: Startup | None = None) -> Stream:
        """Returns a stream on which the agent awaits its first message."""
        startup = startup or self.startup
        for tried in range(1, _TRIES):
            try:
                return await self._dial_once(startup)
            except HostError as error:
                if not error.transient:
                    raise
            await asyncio.sleep(random.uniform(0.5, 1.5) * min(0.1 * 2**tried, 2.0))
        return await self._dial_once(startup)

    async def _dial_once(self, startup: Startup) -> Stream:
        limit = _SETUP_TIMEOUT if startup.setup else _LOGIN_TIMEOUT
        try:
            return await self._start(startup, limit)
        except asyncio.TimeoutError:
            remedy = "Check that neither the login nor --setup waits for input, and that its disks respond."
            raise HostError(f"the agent had not started after {limit:.0f} s", remedy) from None

    async def _start(self, startup: Startup, limit: float) -> Stream:
        """`limit` holds for each of the connection, the login and the startup script."""
        ahead = head_start.take(startup) if self.is_local and not self.access.wrap else None
        head_start.dismiss()
        marker = ahead.marker if ahead else new_marker()
        stream, explain = await within(limit, self._open_shell(startup, ahead.child if ahead else None))
        try:
            if not ahead:
                stream.pipe.write(startup_script(startup, marker))
            handshake = Handshake(stream, marker)
            await self._await_shell(handshake, limit)
            await within(limit, handshake.await_agent(explain))
        except BaseException:
            await stream.call_off()
            raise
        return stream

    async def _await_shell(self, handshake: Handshake, login_limit: float) -> None:
        """Waits until the startup script runs or the stream ends. A prolog or a container may take minutes."""
        clock = RunningClock()  # a job that Slurm suspends loses none of its time
        next_look = _LOOK_INTERVAL
        earlier: list[str] = []
        try:
            while not (await asyncio.wait([handshake.shell], timeout=_TICK))[0]:
                waited = clock.now()
                if handshake.has_entered_wrap:
                    self.awaited = _WRAP
                elif self.via == "slurm":
                    self.awaited = _STEP
                limit = _SLOW_START_TIMEOUT if self.awaited and self.show_output else login_limit
                if waited > limit and self.awaited:
                    problem = f"{self.awaited} had not started after {wording.duration(limit)}"
                    raise HostError("\n".join([problem, *handshake.printed()[-8:]]), _REMEDIES[self.awaited])
                if waited > limit:
                    raise asyncio.TimeoutError
                if self.awaited and self.show_output and waited > next_look:
                    printed = handshake.printed()
                    # A line that has no end yet is shown once nothing more is added to it.
                    self.show_output(handshake.printed(with_unfinished=printed == earlier))
                    next_look, earlier = waited + _LOOK_INTERVAL, printed
        finally:
            self.awaited = ""

    async def _open_shell(
        self, startup: Startup, started: Child | None
    ) -> tuple[Stream, Callable[[str], HostError]]:
        access = self.access
        allocated = access.is_allocated(self.host)
        command = shell_command(startup, login=not (self.is_local or allocated or access.wrap))
        if access.wrap:
            command = (
                f"echo {ENTERING_WRAP}; echo {ENTERING_WRAP} >&2; {access.wrap} sh -c {shlex.quote(command)}"
            )
        if access.allocation and allocated:
            self.via = "slurm"
            job = access.allocation.job
            argv = await in_thread(lambda: srun.srun_argv(job, self.host.name, access.srun_args, command))
            return CommandStream(await start_command(argv, srun.srun_environment())), srun.explain
        if self.is_local:
            self.via = "local"
            stream = CommandStream(
                started or await start_command(["/bin/sh", "-c", command], None), is_agent=True
            )
            return stream, lambda said: HostError(
                said.strip() or "the shell ended", "Check /bin/sh.", reached=True
            )
        ssh = await self._over_ssh(f"exec sh -c {shlex.quote(command)}")
        return ssh, lambda said: openssh.explain(self.host, said)

    async def _over_ssh(self, command: str) -> Stream:
        from launcher.transport import knownhosts, sshconfig

        settings = await in_thread(lambda: sshconfig.read_settings(self.host, self.access.ssh_config))
        forced = self.access.transport == "paramiko" or (
            self.access.transport == "auto" and not settings.has_client
        )
        if forced and settings.is_routed:
            remedy = "Use --transport auto or openssh, with OpenSSH's client installed."
            raise HostError("paramiko is not used for ProxyJump or ProxyCommand", remedy, reached=True)
        if forced or (self.access.transport != "openssh" and settings.is_plain and self.via != "openssh"):
            known = await in_thread(lambda: knownhosts.look_up(settings.key_name, settings.known_hosts_files))
            if forced or known.trusted:
                from launcher.transport import direct

                try:
                    self.via = "paramiko"
                    return await direct.open_stream(settings, known, command)
                except direct.SshFailure as failure:
                    # Otherwise OpenSSH gets its turn: it has more ways to log in, and better words for failing.
                    if forced or failure.network:
                        raise openssh.explain(self.host, str(failure)) from None
        self.via = "openssh"
        argv = openssh.ssh_argv(self.host, self.access.ssh_config, command, settings.connect_timeout)
        return CommandStream(await start_command(argv, openssh.ssh_environment()), is_ssh=True)
