"""A host's settings from the user's ssh config, and whether they are plain enough for paramiko."""

import getpass
import os
import re
import shutil
import subprocess
from dataclasses import dataclass

from launcher.planning.hosts import Host
from launcher.transport import openssh
from launcher.transport.stream import HostError

_DEFAULT_KEYS = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"]
# Settings that paramiko would silently disregard, each with the values at which it does nothing.
_ROUTING: dict[str, tuple[str, ...]] = {"proxyjump": ("none",), "proxycommand": ("none",)}
_OPENSSH_ONLY = _ROUTING | {
    "bindaddress": (),
    "bindinterface": (),
    "certificatefile": (),
    "controlpath": ("none",),
    "forwardagent": ("no",),
    "identityagent": ("SSH_AUTH_SOCK",),
    "knownhostscommand": ("none",),
    "pkcs11provider": ("none",),
    "pubkeyauthentication": ("yes", "true"),
    "revokedhostkeys": ("none",),
    "setenv": (),
    "addressfamily": ("any",),
}


@dataclass(frozen=True)
class SshSettings:
    alias: str
    values: dict[str, list[str]]

    def get(self, key: str, default: str = "") -> str:
        return self.values.get(key, [default])[0]

    @property
    def hostname(self) -> str:
        return self.get("hostname", self.alias)

    @property
    def port(self) -> int:
        return int(self.get("port", "22"))

    @property
    def user(self) -> str:
        return self.get("user") or getpass.getuser()

    @property
    def connect_timeout(self) -> float:
        value = self.get("connecttimeout")
        return float(value) if value.isdecimal() and int(value) else openssh.CONNECT_TIMEOUT

    @property
    def key_name(self) -> str:
        """The name under which known_hosts records this host."""
        return self.get("hostkeyalias") or (
            self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"
        )

    @property
    def identity_files(self) -> list[str]:
        return [self._expand(path) for path in self.values.get("identityfile", _DEFAULT_KEYS)]

    @property
    def known_hosts_files(self) -> list[str]:
        user = self.get("userknownhostsfile", "~/.ssh/known_hosts")
        system = self.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
        return [self._expand(path) for path in f"{user} {system}".split()]

    @property
    def is_routed(self) -> bool:
        return self._uses_any(_ROUTING)

    @property
    def is_plain(self) -> bool:
        has_certificate = any(os.path.exists(f"{path}-cert.pub") for path in self.identity_files)
        # Debian and Red Hat turn GSSAPI on for everyone, so only a ticket shows that it is in use.
        has_ticket = "KRB5CCNAME" in os.environ or os.path.exists(f"/tmp/krb5cc_{os.getuid()}")
        uses_kerberos = has_ticket and self.get("gssapiauthentication") == "yes"
        return not (self._uses_any(_OPENSSH_ONLY) or has_certificate or uses_kerberos)

    def _uses_any(self, settings: dict[str, tuple[str, ...]]) -> bool:
        return any(key in self.values and self.get(key) not in idle for key, idle in settings.items())

    def _expand(self, path: str) -> str:
        home = os.path.expanduser("~")
        tokens = {
            "h": self.hostname,
            "p": str(self.port),
            "r": self.user,
            "n": self.alias,
            "d": home,
            "%": "%",
        }
        return os.path.expanduser(re.sub("%(.)", lambda token: tokens.get(token[1], token[0]), path))


def read_settings(host: Host, config: str | None) -> SshSettings:
    """Blocks. `ssh -G` follows Include and Match as ssh does; paramiko's reader is for machines without it."""
    values = _from_openssh(host, config) if shutil.which("ssh") else _from_paramiko(host, config)
    return SshSettings(host.name, values)


def _from_openssh(host: Host, config: str | None) -> dict[str, list[str]]:
    argv = ["ssh", "-G", *openssh.destination_arguments(host, config)]
    remedy = "Mend your ssh config, until `ssh -G HOST` prints its settings."
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=30,
            start_new_session=True,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HostError(str(error), remedy) from None
    if done.returncode:
        raise HostError(os.fsdecode(done.stderr).strip(), remedy, reached=True)
    values: dict[str, list[str]] = {}
    for line in os.fsdecode(done.stdout).splitlines():
        key, _, value = line.partition(" ")
        values.setdefault(key, []).append(value)
    return values


def _from_paramiko(host: Host, config: str | None) -> dict[str, list[str]]:
    import paramiko

    path = config or os.path.expanduser("~/.ssh/config")
    try:
        found = dict(paramiko.SSHConfig.from_path(path).lookup(host.name)) if os.path.exists(path) else {}
    except (OSError, paramiko.SSHException) as error:
        raise HostError(f"cannot read {path}: {error}", "Install OpenSSH's client.", reached=True) from None
    found |= {key: str(value) for key, value in (("user", host.user), ("port", host.port)) if value}
    return {key: value if isinstance(value, list) else [value] for key, value in found.items()}
