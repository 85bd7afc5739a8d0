"""The verdict on a run that Slurm has ended."""

import signal

from launcher.diagnosis.grounds import StopRequested
from launcher.diagnosis.verdict import Remedy, Verdict
from launcher.errors import EXIT_REQUEUED, EXIT_UNREACHABLE
from launcher.results.causes import Cause
from launcher.slurm.job_state import Ending

_TERMINATED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_CAUSES_AND_CODES: dict[Ending, tuple[Cause, int]] = {
    Ending.TIME_LIMIT: ("slurm-time-limit", _TERMINATED),
    Ending.PREEMPTED: ("slurm-preempted", _TERMINATED),
    Ending.CANCELLED: ("slurm-cancelled", _TERMINATED),
    Ending.REQUEUED: ("requeued", EXIT_REQUEUED),
    Ending.NODE_FAILURE: ("slurm-node-failure", EXIT_UNREACHABLE),
    Ending.OUT_OF_MEMORY: ("slurm-out-of-memory", _KILLED),
    Ending.UNKNOWN: ("launcher-lost", EXIT_UNREACHABLE),
}

REQUEUED = Verdict(*_CAUSES_AND_CODES[Ending.REQUEUED])


def may_be_slurms_doing(verdict: Verdict) -> bool:
    """Slurm signals every process at once, so the launcher may first hear of a dead worker or a lost host."""
    return verdict.outcome == "host-lost" or verdict.exit_code in (_TERMINATED, _KILLED)


def ended_by_slurm(ending: Ending, before: Verdict | None = None) -> Verdict:
    """`before` is the launcher's own verdict. If it found the job stalled, its culprits are kept."""
    cause, code = _CAUSES_AND_CODES[ending]
    if before and isinstance(before.grounds, StopRequested) and before.grounds.stall:
        return Verdict(cause, code, culprits=before.culprits)
    if ending is Ending.TIME_LIMIT:
        return Verdict(cause, code, remedies=(Remedy.USE_REQUEUE,))
    return Verdict(cause, code)
