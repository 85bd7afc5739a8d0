"""What `scontrol show job` says about a job, and what that means for a run inside it."""

import enum
import re
from typing import NamedTuple

_NOT_OVER = (
    "PENDING",
    "RUNNING",
    "SUSPENDED",
    "COMPLETING",
    "CONFIGURING",
    "RESIZING",
    "SIGNALING",
    "STOPPED",
)
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD")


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
    state: str
    reason: str = ""
    restarts: int = 0
    is_preempted: bool = False
    """It is set as soon as a job is chosen, while it still has its GraceTime."""
    can_requeue: bool = False

    @property
    def is_over(self) -> bool:
        return self.state not in (*_NOT_OVER, *_WAITING)

    def has_left(self, restarts: int) -> bool:
        """Whether no process remains of the allocation that began after so many requeues."""
        return (
            self.is_over
            or self.state in _WAITING
            or (self.restarts > restarts and self.state != "COMPLETING")
        )

    def ending(self, restarts: int) -> Ending | None:
        """Why that allocation ends; None if it goes on."""
        if self.is_over:
            return _ENDINGS.get(self.state, Ending.UNKNOWN)
        if self.restarts > restarts or self.state in _WAITING:
            return Ending.REQUEUED
        if self.is_preempted:
            return Ending.PREEMPTED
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
