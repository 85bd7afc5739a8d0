"""What NVML has reported of the job's GPUs, as warnings and as evidence."""

from collections.abc import Container, Iterable

from launcher import protocol as p
from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.roster import Roster
from launcher.planning.health import remedy_for

_MOST_LINES = 3


def describe_trouble(trouble: p.GpuTrouble, roster: Roster) -> str:
    host = roster.host_label(trouble.ranks[0])
    return f"GPU {trouble.gpu} on {host} ({wording.ranks(trouble.ranks)}) {trouble.text}"


def trouble_warning(trouble: p.GpuTrouble, roster: Roster) -> str:
    return f"{describe_trouble(trouble, roster)}\n  {remedy_for(trouble.kind, trouble.is_fault)}"


def evidence_for(ranks: Iterable[int], state: AttemptState, kinds: Container[str] | None = None) -> list[str]:
    """A sentence for each trouble of these ranks' GPUs."""
    wanted = set(ranks)
    found = [
        each for each in state.troubles if wanted & set(each.ranks) and (kinds is None or each.kind in kinds)
    ]
    return [f"{describe_trouble(each, state.roster)}." for each in found[:_MOST_LINES]]


def evidence_in_a_verdict(culprits: Iterable[int], state: AttemptState) -> list[str]:
    """Describes the GPU faults that may have ended an attempt.

    Those are new faults on any GPU, and the older faults and lesser Xids of the culprits' GPUs.
    """
    blamed = set(culprits)

    def may_have_ended_it(trouble: p.GpuTrouble) -> bool:
        is_culprits = bool(blamed & set(trouble.ranks))
        if trouble.is_fault:
            return trouble.is_new or is_culprits
        return trouble.kind.startswith("xid-") and is_culprits

    faults = sorted(filter(may_have_ended_it, state.troubles), key=lambda each: not each.is_fault)
    lines = []
    for fault in faults[:_MOST_LINES]:
        remark = "which may be the cause" if fault.is_new else "as before the job"
        lines.append(f"{describe_trouble(fault, state.roster)}, {remark}.")
    return lines
