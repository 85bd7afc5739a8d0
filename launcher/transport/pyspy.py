"""The launcher's own py-spy, as it travels to a host."""

import functools
import os
import zlib
from typing import NamedTuple

from launcher.common import debuglog

_MACHINES = {3: "i686", 21: "ppc64le", 40: "armv7l", 62: "x86_64", 183: "aarch64"}  # by ELF's numbers


class Program(NamedTuple):
    """The file of py-spy, and the kind of machine that it runs on."""

    path: str
    name: str
    """Its name in a host's cache."""
    machine: str | None
    """As `uname -m` has it; None if it is not for Linux."""


@functools.cache
def program() -> Program | None:
    """The one that was installed with this package, which need not be on the PATH."""
    import hashlib  # these two are slow and large, and most runs never get here
    import importlib.metadata

    try:
        (file,) = [each for each in importlib.metadata.files("py-spy") or () if each.name == "py-spy"]
        content = file.read_binary()
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError):
        debuglog.passed_over()
        return None
    machine = None
    if content[:4] == b"\x7fELF":
        machine = _MACHINES.get(int.from_bytes(content[18:20], "little"))
    return Program(os.fspath(file.locate()), f"py-spy-{hashlib.sha256(content).hexdigest()[:24]}", machine)


@functools.cache
def packed(path: str) -> bytes:
    with open(path, "rb") as file:
        return zlib.compress(file.read(), 1)
