"""What `scontrol show job` says about a job, and what that means for a run inside it."""

import enum
import re
from typing import NamedTuple

_ON_ITS_NODES = ("RUNNING", "SUSPENDED", "COMPLETING", "CONFIGURING", "RESIZING", "SIGNALING", "STOPPED")
_WAITING = (
    "PENDING",
    "EXPEDITING",  # requeued, and first in line
    "REQUEUED",
    "REQUEUE_HOLD",
    "REQUEUE_FED",
    "SPECIAL_EXIT",
    "RESV_DEL_HOLD",
)
_STAGING_OUT = "STAGE_OUT"  # its processes have ended, and its burst buffer is being copied
_OVER = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "DEADLINE",
    "PREEMPTED",
    "NODE_FAIL",
    "BOOT_FAIL",
    "OUT_OF_MEMORY",
    "REVOKED",  # another cluster of the federation runs it
    "FORGOTTEN",
)


class Ending(enum.Enum):
    """Why Slurm has ended an allocation, or is ending it. The words follow "Slurm job 7"."""

    TIME_LIMIT = "reached its time limit"
    PREEMPTED = "was preempted"
    CANCELLED = "was cancelled"
    REQUEUED = "was requeued"
    NODE_FAILURE = "lost a node"
    OUT_OF_MEMORY = "ran out of memory"
    UNKNOWN = "has ended"


_ENDINGS = {
    "TIMEOUT": Ending.TIME_LIMIT,
    "DEADLINE": Ending.TIME_LIMIT,
    "PREEMPTED": Ending.PREEMPTED,
    "CANCELLED": Ending.CANCELLED,
    "NODE_FAIL": Ending.NODE_FAILURE,
    "OUT_OF_MEMORY": Ending.OUT_OF_MEMORY,
}


class JobState(NamedTuple):
    """The fields of `scontrol show job` that matter to a run."""

    state: str
    reason: str = ""
    restarts: int = 0
    is_preempted: bool = False
    """It is set as soon as a job is chosen, while it still has its GraceTime."""
    can_requeue: bool = False

    @property
    def is_known(self) -> bool:
        """False for a state that a later Slurm has added. Such a job is not taken to have ended."""
        return self.state in (*_ON_ITS_NODES, *_WAITING, _STAGING_OUT, *_OVER)

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return self.state in _OVER

    def has_left(self, restarts: int) -> bool:
        """Whether no process remains of the allocation that began after so many requeues."""
        if self.state in _ON_ITS_NODES:
            return self.restarts > restarts and self.state != "COMPLETING"
        return self.is_known

    def ending(self, restarts: int) -> Ending | None:
        """Why that allocation ends; None if it goes on."""
        if self.is_over:
            return _ENDINGS.get(self.state, Ending.UNKNOWN)
        if self.restarts > restarts or self.is_waiting:
            return Ending.REQUEUED
        if self.is_preempted:
            return Ending.PREEMPTED
        if self.state == _STAGING_OUT:
            return Ending.UNKNOWN
        if self.state != "COMPLETING":
            return None
        # COMPLETING hides the state that is to come, and only some causes leave a reason.
        reasons = {"TimeLimit": Ending.TIME_LIMIT, "NodeDown": Ending.NODE_FAILURE, "None": Ending.CANCELLED}
        return reasons.get(self.reason, Ending.UNKNOWN)


FORGOTTEN = JobState("FORGOTTEN")
"""The controller drops a job some minutes after its end."""


def read_job_state(shown: str, job: str) -> JobState | None:
    """From `scontrol show job`. For the id that an array has as a whole, that lists all of its tasks."""
    for record in re.split(r"(?m)^(?=JobId=)", shown):
        # The first line ends with the job's name, and the later ones hold paths: both are the user's own text.
        head, _, rest = record.partition("\n")
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", rest)))
        if head.startswith(f"JobId={job} ") and "JobState" in fields:
            restarts = fields.get("Restarts", "")
            return JobState(
                state=fields["JobState"],
                reason=fields.get("Reason", ""),
                restarts=int(restarts) if restarts.isdecimal() else 0,
                is_preempted=fields.get("PreemptTime", "None") != "None",
                can_requeue=fields.get("Requeue") == "1" and fields.get("BatchFlag") != "0",
            )
    return None
