"""Packing the code that an agent and a probe load at their start, so that the next ones on this host start sooner."""

from __future__ import annotations

import os
import sys

from launcher.common import debuglog
from launcher.probe import packed

_PROBE = os.path.dirname(packed.__file__)
_PACKAGE = os.path.dirname(_PROBE)


def settle() -> None:
    """To be called when the agent has loaded what it starts with."""
    if packed.dismiss():  # or else this code is not in a cache, and may change
        with debuglog.suppress(OSError):
            _pack_what_is_missing()


def _pack_what_is_missing() -> None:
    if not packed.is_packed(_PACKAGE):
        ours = [module for name, module in sys.modules.items() if name.startswith("launcher.")]
        packed.pack(_PACKAGE, [str(module.__file__) for module in ours])
    if not packed.is_packed(_PROBE):
        folders = [(folder, names) for folder, _, names in os.walk(_PROBE)]
        packed.pack(
            _PROBE, [f"{at}/{name}" for at, names in folders for name in names if name.endswith(".py")]
        )
