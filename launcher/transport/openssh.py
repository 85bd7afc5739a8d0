"""The system's `ssh`: its arguments, and what its complaints mean."""

import os
import re

from launcher.planning.hosts import Host
from launcher.transport.stream import HostError

CONNECT_TIMEOUT = 15

_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",  # every host would try to bind the same local ports
    "ControlMaster=no",  # use a shared connection that exists, but leave none behind
    "ForwardX11=no",
    "RemoteCommand=none",
    # Heartbeats judge silence, so ssh never gives up. But one that a killed launcher has left behind must send
    # something now and then, or it would never learn that its connection is gone.
    "ServerAliveInterval=10",
    "ServerAliveCountMax=1000000",
)


def destination_arguments(host: Host, config: str | None) -> list[str]:
    arguments = []
    if config:
        arguments += ["-F", config]
    if host.user:
        arguments += ["-l", host.user]
    if host.port:
        arguments += ["-p", str(host.port)]
    return [*arguments, "--", host.name]


def ssh_argv(host: Host, config: str | None, command: str, connect_timeout: float) -> list[str]:
    options = [f"-o{option}" for option in (*_OPTIONS, f"ConnectTimeout={connect_timeout:.0f}")]
    return ["ssh", "-T", *options, *destination_arguments(host, config), command]


def ssh_environment() -> dict[str, str]:
    """BatchMode does not reach the `ssh` that serves a jump, which would open a password dialogue."""
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}


def explain(host: Host, complaint: str) -> HostError:
    """Also reads the paramiko transport's complaints, which use OpenSSH's words."""
    port = f" -p {host.port}" if host.port else ""
    login = f"ssh{port} {host.label.split()[0]}"
    lines = [line.strip() for line in complaint.splitlines() if line.strip() and not line.startswith("@")]
    reason = "\n".join(lines[-3:]) or "the connection closed without a reason"
    if re.search("IDENTIFICATION HAS CHANGED|Host key for .* has changed|REVOKED", complaint):
        remedy = (
            f"If the host was reinstalled, remove the old key with `ssh-keygen -R`, then run `{login}` once."
        )
        return HostError(f"its host key has changed or was revoked\n{reason}", remedy)
    if "Host key verification failed" in complaint:
        return HostError(f"its host key is not known\n{reason}", f"Run `{login}` once, and check the key.")
    if re.search("Permission denied|Too many authentication failures", complaint):
        remedy = (
            f"`{login}` must work without a prompt: use ssh-copy-id, and ssh-add for a key with a passphrase."
        )
        return HostError(f"it refused the login\n{reason}", remedy)
    if "Could not resolve" in complaint:
        return HostError(reason, "Check the name, or give it a HostName in your ssh config.")
    dropped = re.search("kex_exchange_identification|Connection (closed|reset) by|MaxStartups", complaint)
    remedy = f"Check that the host is up, and that `{login}` works."
    return HostError(reason, remedy, transient=bool(dropped) and "open failed" not in complaint)
