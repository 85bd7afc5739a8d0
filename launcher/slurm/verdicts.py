"""The verdict on a run that Slurm has ended."""

import signal

from launcher.diagnosis.outcome import Verdict
from launcher.errors import EXIT_REQUEUED, EXIT_UNREACHABLE
from launcher.results.causes import Outcome
from launcher.slurm.job_state import Ending

_TERMINATED = 128 + signal.SIGTERM
_OUTCOMES: dict[Ending, tuple[Outcome, int]] = {
    Ending.REQUEUED: ("requeued", EXIT_REQUEUED),
    Ending.NODE_FAILURE: ("host-lost", EXIT_UNREACHABLE),
    Ending.OUT_OF_MEMORY: ("failed", 128 + signal.SIGKILL),
    Ending.UNKNOWN: ("launcher-lost", EXIT_UNREACHABLE),
}
_HOW_TO_GO_ON = "To save and go on instead, use `launch --requeue` with `#SBATCH --signal=B:USR1@120`."


def may_be_slurms_doing(verdict: Verdict) -> bool:
    """Slurm signals every process at once, so the launcher may first hear of a dead worker or a lost host."""
    return verdict.outcome == "host-lost" or verdict.exit_code in (_TERMINATED, 128 + signal.SIGKILL)


def ended_by_slurm(job: str, ending: Ending, before: Verdict | None = None) -> Verdict:
    """`before` is the launcher's own verdict. What it says of a stall is kept."""
    outcome, code = _OUTCOMES.get(ending, ("stopped", _TERMINATED))
    lines = [f"Slurm job {job} {ending.value}"]
    stalled = before and before.outcome == "stopped" and before.summary.partition(", having ")[2]
    lines += [f"It had {stalled}"] if stalled else [_HOW_TO_GO_ON] * (ending is Ending.TIME_LIMIT)
    return Verdict(outcome, code, "\n  ".join(lines), before.culprits if before and stalled else ())


def requeued(job: str, why: str) -> Verdict:
    return Verdict("requeued", EXIT_REQUEUED, f"Slurm job {job} {why}, and is requeued")


def with_line(verdict: Verdict, line: str) -> Verdict:
    return verdict._replace(summary=f"{verdict.summary}\n  {line}")
