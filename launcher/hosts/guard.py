"""A shell that outlives a killed launcher, and then tells the hosts.

An agent cannot tell a dead launcher from a reset connection: sshd just closes its stream. So it waits for proof.
"""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
from typing import IO, Any

from launcher import protocol as p
from launcher.common import debuglog
from launcher.common.waiting import within
from launcher.hosts import oneshot
from launcher.planning.hosts import Host
from launcher.transport.dialer import ConnectOptions, Dialer
from launcher.transport.script import Startup
from launcher.transport.stream import HostError

# A line says that the launcher has ended by itself. The end of the pipe says that it was killed.
_WAIT = 'read -r released || exec "$0" -m launcher.hosts.guard "$1"'
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_PATIENCE = 15.0
_TOLD_FIRST = 2  # agents pass the news on, which is quicker than many logins side by side


class Guard:
    """Keeps a shell that tells the SSH hosts to stop if this launcher is killed."""

    def __init__(self) -> None:
        self._shell: subprocess.Popen[bytes] | None = None
        self._agents: IO[bytes] | None = None

    def watch_over(self, dialer: Dialer, python: str, address: p.AgentAddress) -> None:
        """Adds an agent to those that are told. Raises OSError."""
        if self._agents is None:
            self._agents = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - has no name, so only we can read it
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _WAIT, sys.executable, str(self._agents.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._agents.fileno()],
                cwd="/",  # in the working folder, a `launcher.py` of the user's would be run in our place
                env=_environment(),
                start_new_session=True,
            )
        host = dialer.host
        access = dialer.access
        entry = {
            "host": [host.name, host.user, host.port],
            "access": [access.transport, access.ssh_config, access.wrap],
            "startup": dialer.startup._asdict(),
            "python": python,
            "address": address,
        }
        self._agents.write(json.dumps(entry).encode() + b"\n")

    def release(self) -> None:
        if self._shell and self._agents:
            with debuglog.suppress(OSError, subprocess.TimeoutExpired):
                self._shell.communicate(b"\n", timeout=1)
            self._agents.close()
            self._shell = None


def _environment() -> dict[str, str]:
    """Ours, but with no path into the user's project, and able to import us however we were found."""
    return {**os.environ, "PYTHONPATH": _PACKAGE_PARENT}


async def _tell(entry: dict[str, Any]) -> None:
    transport, ssh_config, wrap = entry["access"]
    if transport == "auto" and shutil.which("ssh"):
        transport = "openssh"  # importing paramiko takes longer than a login
    dialer = Dialer(
        ConnectOptions(transport, ssh_config, wrap), Host(*entry["host"]), Startup(**entry["startup"])
    )
    with debuglog.suppress(HostError, asyncio.TimeoutError):
        asking = oneshot.ask(dialer, p.Abandon(entry["address"]), _PATIENCE, entry["python"])
        await within(_PATIENCE, asking)


async def _tell_all(entries: list[dict[str, Any]]) -> None:
    first = [asyncio.create_task(_tell(entry)) for entry in entries[:_TOLD_FIRST]]
    if first:
        await asyncio.wait(first, timeout=1)
    await asyncio.gather(*first, *map(_tell, entries[_TOLD_FIRST:]))


if __name__ == "__main__":
    with open(int(sys.argv[1]), "rb") as agents:
        agents.seek(0)
        asyncio.run(_tell_all([json.loads(line) for line in agents if line.endswith(b"\n")]))
