"""A host's settings from the user's ssh config, and whether they are plain enough for paramiko."""

import functools
import getpass
import os
import re
import shutil
import subprocess
import threading
from fnmatch import fnmatchcase
from typing import NamedTuple

from launcher.common import debuglog
from launcher.planning.hosts import Host
from launcher.transport import openssh
from launcher.transport.stream import HostError

_DEFAULT_KEYS = ["~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"]
_SYSTEM_CONFIG = "/etc/ssh/ssh_config"
# Any setting that is not at OpenSSH's default needs OpenSSH, unless one of these tables excuses it.
_APPLIED_BY_PARAMIKO = re.compile(
    r"host|hostname|port|user|hostkeyalias|connecttimeout|identityfile|identitiesonly|requiredrsasize"
    r"|(user|global)knownhostsfile|stricthostkeychecking|canonical.*"
)
# Our `ssh` command overrides these, or they do not bear on a login with a plain key to a recorded host.
_WITHOUT_EFFECT = re.compile(
    r"batchmode|control(master|persist)|serveralive.*|tcpkeepalive|requesttty|remotecommand|(enable)?escape.*"
    r"|(local|remote|dynamic)forward|clearallforwardings|exitonforwardfailure|gatewayports|permitremoteopen"
    r"|streamlocal.*|forwardx11.*|xauthlocation|log(level|verbose)|syslogfacility|fingerprinthash"
    r"|visualhostkey|hashknownhosts|updatehostkeys|addkeystoagent|(apple)?usekeychain|ignoreunknown|tag"
    r"|gssapi.*|hostbased.*|casignaturealgorithms|numberofpasswordprompts"
    r"|(password|challengeresponse)authentication|kbdinteractive.*"
)
# Distributions set these for everyone, so paramiko keeps to them too. A user's own choice still gets OpenSSH,
# since paramiko lacks many algorithms and has its own order for the rest.
_SET_BY_DISTRIBUTIONS = {
    "ciphers",
    "hostkeyalgorithms",
    "kexalgorithms",
    "macs",
    "pubkeyacceptedalgorithms",
    "sendenv",
}
_LOCALE = re.compile(r"LANG|LANGUAGE|LC_.*")
_FORMER_NAMES = {"pubkeyacceptedkeytypes": "pubkeyacceptedalgorithms"}
_asking = threading.Lock()  # all hosts are dialled at once, and the defaults are read once for all

Values = dict[str, list[str]]


class SshSettings(NamedTuple):
    """What the ssh config says of one host."""

    alias: str
    values: Values
    needing_openssh: tuple[str, ...] = ()
    """The settings that paramiko would not apply as OpenSSH does."""
    has_client: bool = True
    """Whether this machine has OpenSSH's `ssh`."""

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
        if value.isdecimal() and int(value):
            return float(value)
        return openssh.CONNECT_TIMEOUT

    @property
    def key_name(self) -> str:
        """The name under which known_hosts records this host."""
        if alias := self.get("hostkeyalias"):
            return alias
        if self.port == 22:
            return self.hostname
        return f"[{self.hostname}]:{self.port}"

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
        return any(self.get(key, "none") != "none" for key in ("proxyjump", "proxycommand"))

    @property
    def is_plain(self) -> bool:
        has_certificate = any(os.path.exists(f"{path}-cert.pub") for path in self.identity_files)
        # Debian and Red Hat turn GSSAPI on for everyone, so only a ticket shows that it is in use.
        has_ticket = "KRB5CCNAME" in os.environ or os.path.exists(f"/tmp/krb5cc_{os.getuid()}")
        uses_gssapi = "yes" in (self.get("gssapiauthentication"), self.get("gssapikeyexchange"))
        return not (self.needing_openssh or has_certificate or (has_ticket and uses_gssapi))

    def allows(self, key: str, algorithm: str) -> bool:
        """Whether a list such as `ciphers` permits this algorithm."""
        listed = self.get(key, "*")
        # `ssh -G` resolves patterns and the prefixes +, - and ^, but paramiko's reader leaves them.
        patterns = listed.removeprefix("-").split(",")
        wildcards = [each for each in patterns if "*" in each or "?" in each]  # the rest need no regex
        named = algorithm in patterns or any(fnmatchcase(algorithm, each) for each in wildcards)
        return listed.startswith(("+", "^")) or named != listed.startswith("-")

    def sends(self, variable: str) -> bool:
        """Whether `SendEnv` names this variable."""
        patterns = " ".join(self.values.get("sendenv", [])).split()
        return any(fnmatchcase(variable, pattern) for pattern in patterns)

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
    """Reads a host's settings. Blocks.

    `ssh -G` follows Include and Match as ssh does; paramiko's reader is for machines without it.
    """
    if not shutil.which("ssh"):
        return SshSettings(host.name, _from_paramiko(host, config), has_client=False)
    values = _from_openssh(openssh.destination_arguments(host, config))
    needing = tuple(key for key, value in values.items() if _needs_openssh(key, value, config))
    if needing:
        debuglog.debug(f"{host.name}: paramiko would not apply {', '.join(needing)}")
    return SshSettings(host.name, values, needing)


def _needs_openssh(key: str, value: list[str], config: str | None) -> bool:
    if _APPLIED_BY_PARAMIKO.fullmatch(key) or _WITHOUT_EFFECT.fullmatch(key):
        return False
    if key == "sendenv" and all(map(_LOCALE.fullmatch, value)):
        return False
    if (key, value) == ("identityagent", ["SSH_AUTH_SOCK"]):
        return False
    with _asking:
        if value == _defaults(os.devnull).get(key):
            return False
        # With a config of its own, ssh does not read the system's.
        may_be_the_systems = key in _SET_BY_DISTRIBUTIONS and config is None
        return not (may_be_the_systems and value == _defaults(_SYSTEM_CONFIG).get(key))


@functools.cache
def _defaults(config: str) -> Values:
    """What this config alone gives a host that it does not name. Nothing, if it cannot be read."""
    try:
        return _from_openssh(["-F", config, "unnamed.invalid"])
    except HostError:
        debuglog.passed_over()
        return {}


def _from_openssh(arguments: list[str]) -> Values:
    argv = ["ssh", "-G", *arguments]
    remedy = "Fix your ssh config, so that `ssh -G HOST` prints its settings."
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
    values: Values = {}
    for line in os.fsdecode(done.stdout).splitlines():
        key, _, value = line.partition(" ")
        values.setdefault(_FORMER_NAMES.get(key, key.lower()), []).append(value)
    return values


def _from_paramiko(host: Host, config: str | None) -> Values:
    import paramiko

    path = config or os.path.expanduser("~/.ssh/config")
    try:
        found = {}
        if os.path.exists(path):
            found = dict(paramiko.SSHConfig.from_path(path).lookup(host.name))
    except (OSError, paramiko.SSHException) as error:
        raise HostError(f"cannot read {path}: {error}", "Install OpenSSH's client.", reached=True) from None
    found |= {key: str(value) for key, value in (("user", host.user), ("port", host.port)) if value}
    return {key: value if isinstance(value, list) else [value] for key, value in found.items()}
