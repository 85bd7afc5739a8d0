"""What the agent keeps of each process that trains."""

from __future__ import annotations

import psutil

from launcher.common.reports import Status


class RankProcess:
    """A rank on this host. In a launch it is a worker itself; under `launch watch` it is found below one."""

    def __init__(self, rank: int, gpu: str | None) -> None:
        self.rank = rank
        self.gpu = gpu
        """The UUID of its GPU."""
        self.gpu_memory = 0
        self.peak_gpu_memory = 0
        self.peak_memory = 0
        self.process: psutil.Process | None = None

    @property
    def label(self) -> Status:
        """The fields by which its statuses and snapshots say whose they are."""
        return {"rank": self.rank}
