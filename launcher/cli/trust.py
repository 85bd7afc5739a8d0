"""Which settings from a file of defaults may run code in a command that runs no script.

`launch gpus`, `launch check` and `--dry-run` look harmless, and launch.toml may have come with a fresh clone. So they
use a setting that can run code only after a real launch has used the same text in the same folder.
"""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Sequence

from launcher.common import debuglog
from launcher.options.table import BY_FLAG, option_of
from launcher.planning.hosts import Host
from launcher.record.folder import runs_dirs
from launcher.spec.text import MAX_FILE_BYTES

_HOST_SETTINGS = ("setup", "python", "workdir")


def remember(words: Iterable[str], hosts: Sequence[Host]) -> None:
    """Notes that a real launch uses these options, and these hosts' own settings."""
    settings = {word for word in words if option_of(word).runs_code} | _own_settings(hosts)
    for digest in filter(None, map(_digest, settings)):
        for store in _stores():
            with debuglog.suppress(OSError):
                os.makedirs(store, 0o700, exist_ok=True)
                os.close(os.open(os.path.join(store, digest), os.O_CREAT, 0o600))
                break


def untrusted_words(words: Iterable[str]) -> list[str]:
    """Returns the words that can run code, and that no launch has used."""
    return [word for word in words if option_of(word).runs_code and not _was_used(word)]


def without_untrusted_settings(hosts: Sequence[Host]) -> tuple[list[Host], list[str]]:
    """Returns the hosts, and the names of the settings that were taken from them."""
    untrusted = {setting for setting in _own_settings(hosts) if not _was_used(setting)}
    safe = []
    for host in hosts:
        kept = {key: value for key, value in host.settings.items() if f"{key}={value}" not in untrusted}
        safe.append(dataclasses.replace(host, settings=kept))
    return safe, sorted({setting.partition("=")[0] for setting in untrusted})


def _own_settings(hosts: Sequence[Host]) -> set[str]:
    return {f"{key}={host.settings[key]}" for host in hosts for key in _HOST_SETTINGS if key in host.settings}


def _was_used(setting: str) -> bool:
    if not (digest := _digest(setting)):
        return False
    return any(os.path.exists(os.path.join(store, digest)) for store in _stores())


def _stores() -> list[str]:
    """The folders, beside those of the runs, that hold an empty file for each digest."""
    return [os.path.join(os.path.dirname(runs), "used-settings") for runs in runs_dirs()]


def _digest(setting: str) -> str | None:
    """Returns a digest of the setting, the file that it names and this folder; None if that file cannot be read."""
    flag, _, value = setting.partition("=")
    names_a_file = flag in BY_FLAG and BY_FLAG[flag].code_is_in_file
    content = b""
    with debuglog.suppress(OSError):
        if names_a_file and value != os.devnull:
            if not os.path.isfile(value):  # a pipe gives its text only once
                return None
            with open(value, "rb") as file:
                content = file.read(MAX_FILE_BYTES)
        # The folder counts, since `source ./env.sh` is other code in another clone.
        parts = [os.getcwdb(), setting.encode(errors="surrogateescape"), content]
        return hashlib.sha256(b"\0".join(parts)).hexdigest()
    return None
