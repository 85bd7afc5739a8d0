"""Where, and as whom, a worker really asks to join. A script may overrule all that the launcher planned."""

from __future__ import annotations

import os
import sys

from .. import frames, live, rank_variables
from ..hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.common.reports import Join


class Joins:
    """Records the address, rank and world size with which the script calls `init_process_group`."""

    def __init__(self) -> None:
        self.latest: Join | None = None
        """Known where `init_process_group` makes the store itself, with env:// or tcp://."""
        self.has_spawned = False
        self._planned = os.environ.get("MASTER_ADDR"), rank_variables.number(os.environ, "MASTER_PORT")

    def watch(self, c10d: Any) -> None:
        wrap(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", before=self._note)
        wrap(c10d, "_update_default_pg", before=lambda args: self._forget() if args[0] is None else None)

    def watch_spawning(self, spawn: Any) -> None:
        wrap(spawn.ProcessContext, "__init__", before=lambda _: setattr(self, "has_spawned", True))

    def _note(self, args: tuple[Any, ...]) -> None:
        address, port, rank, size = args[:4]
        self.latest = {
            "address": str(address),
            "port": int(port),
            "rank": int(rank),
            "size": int(size),
            "planned_address": self._planned[0] or str(address),
            "planned_port": self._planned[1] or int(port),
            "at": frames.location(live.own_frame()),
        }

    def _forget(self) -> None:
        self.latest = None
