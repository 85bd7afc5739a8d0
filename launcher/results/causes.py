"""How a run can end, and why. These names are in reports, so one may be added, but none may change."""

from typing import Literal

Outcome = Literal[
    "running",
    "succeeded",
    "failed",
    "refused",
    "stalled",
    "host-lost",
    "launcher-lost",
    "stopped",
    "taken-over",
    "requeued",
]

Cause = Literal[
    Outcome,
    "exception",
    "exit-code",
    "signal",
    "backend-timeout",
    "rank-absent",
    "rank-left",
    "extra-collective",
    "mismatched-collectives",
    "wrong-rendezvous",
    "child-joined",
    "transfer-failed",
    "tasks-failed",
    "no-result",
    "slurm-out-of-memory",
    "deadlock",
    "stall-timeout",
    "progress-timeout",
    "unreachable",
    "slurm-node-failure",
    "launcher-timeout",
    "interrupted",
    "time-limit",
    "agent-terminated",
    "slurm-time-limit",
    "slurm-preempted",
    "slurm-cancelled",
]
"""docs/json.md says what each means. An outcome is its own cause where nothing more exact is known."""

_CAUSES: dict[Outcome, tuple[Cause, ...]] = {
    "running": (),
    "succeeded": (),
    "failed": (
        "exception",
        "exit-code",
        "signal",
        "backend-timeout",
        "rank-absent",
        "rank-left",
        "extra-collective",
        "mismatched-collectives",
        "wrong-rendezvous",
        "child-joined",
        "transfer-failed",
        "tasks-failed",
        "no-result",
        "slurm-out-of-memory",
    ),
    "refused": (),
    "stalled": ("deadlock", "stall-timeout", "progress-timeout"),
    "host-lost": ("unreachable", "slurm-node-failure"),
    "launcher-lost": ("launcher-timeout",),
    "stopped": (
        "interrupted",
        "time-limit",
        "agent-terminated",
        "slurm-time-limit",
        "slurm-preempted",
        "slurm-cancelled",
    ),
    "taken-over": (),
    "requeued": (),
}


def outcome_of(cause: Cause) -> Outcome:
    """Each cause belongs to exactly one outcome."""
    return next(outcome for outcome, causes in _CAUSES.items() if cause in (outcome, *causes))
