"""What one line of a resource file says about one host."""

from collections.abc import Mapping
from typing import NamedTuple

from launcher.spec.text import Position

MAX_WORKERS = 65_536

GpuId = int | str
"""An index as nvidia-smi shows it, or a `GPU-` or `MIG-` UUID."""


class Entry(NamedTuple):
    """One host as one line of a resource file gives it. A line with a host range makes several."""

    position: Position
    host: str
    user: str | None = None
    port: int | None = None
    gpus: tuple[tuple[GpuId, Position], ...] = ()
    slots: int | None = None
    spare: bool = False
    settings: Mapping[str, str] = {}
