"""GPU workers whose torch runs on the CPU. Such a job seems to succeed, at a fraction of its speed."""

from typing import Literal, NamedTuple

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.evidence import CpuOnly

_INTERVAL = 0.5
_PATIENCE = 10.0
"""Where nothing shows that it cannot use the GPU, a script may train for so long before it does."""
_GATHERING = 3.0
"""For so long the first rank's evidence waits for that of the others, so that one finding covers them all."""

Reason = Literal["cpu-build", "cuda-failed", ""]


class OnCpu(NamedTuple):
    """A finding: these ranks run on the CPU, all with the same evidence."""

    ranks: list[int]
    seen: CpuOnly


def is_driver_too_old(seen: CpuOnly) -> bool:
    """A driver runs any build of its own major version of CUDA, even a later one."""
    major = seen.built_for.partition(".")[0]
    return major.isdigit() and 0 < seen.driver // 1000 < int(major)


def reason_for(seen: CpuOnly) -> Reason:
    """Why torch cannot use the GPU; empty if nothing shows that it cannot."""
    if seen.is_cpu_build:
        return "cpu-build"
    if not seen.has_started_cuda and (seen.complaint or is_driver_too_old(seen)):
        return "cuda-failed"
    return ""


def ranks_on_the_cpu(state: AttemptState) -> dict[int, CpuOnly]:
    """The ranks that were given a GPU, and whose torch has worked on the CPU alone so far."""
    if not state.plan.uses_gpus:
        return {}
    return {rank: seen for rank in state.ranks if (seen := _evidence(state, rank))}


def _evidence(state: AttemptState, rank: int) -> CpuOnly | None:
    figures = state.ranks[rank].figures
    seen = figures.cpu_only
    if seen is None or reason_for(seen):
        return seen
    # Memory that is not torch's belongs to another library, or to a child process.
    holds_memory = figures.gpu_memory or state.process_of(rank).evidence.peak_gpu_memory
    if holds_memory and not seen.has_started_cuda:
        return None
    return seen if figures.steps else None


class CpuWatch:
    """Finds GPU workers that run on the CPU. It reports each kind of evidence once in an attempt."""

    def __init__(self, state: AttemptState) -> None:
        self._state = state
        self._look_at = 0.0
        self._speak_at: float | None = None
        self._exits = 0
        self._gathered: dict[int, CpuOnly] = {}
        self._told: set[CpuOnly] = set()

    def tick(self, now: float) -> list[OnCpu]:
        # A task's facts are replaced soon after its exit.
        has_task_ended = self._state.reuses_workers and self._state.exits != self._exits
        if now < self._look_at and not has_task_ended:
            return []
        self._look_at = now + _INTERVAL
        self._exits = self._state.exits
        self._gather()
        if not self._gathered:
            return []
        if self._speak_at is None:
            self._speak_at = now + _GATHERING
        has_all = len(self._gathered) == len(self._state.ranks)
        return self._take_findings() if has_all or now >= self._speak_at else []

    def close(self) -> list[OnCpu]:
        self._gather()
        return self._take_findings()

    def _gather(self) -> None:
        for rank, seen in ranks_on_the_cpu(self._state).items():
            if seen not in self._told and self._is_settled(rank, seen):
                self._gathered[rank] = seen

    def _is_settled(self, rank: int, seen: CpuOnly) -> bool:
        if self._state.process_of(rank).has_succeeded:
            return True
        figures = self._state.ranks[rank].figures
        if not reason_for(seen):
            return figures.stepped_for >= _PATIENCE
        # One that fails before its first step has its own error explained.
        return bool(figures.steps) or figures.sampled >= _GATHERING

    def _take_findings(self) -> list[OnCpu]:
        by_evidence: dict[CpuOnly, list[int]] = {}
        for rank, seen in sorted(self._gathered.items()):
            by_evidence.setdefault(seen, []).append(rank)
        self._told.update(by_evidence)
        self._gathered = {}
        self._speak_at = None
        return [OnCpu(ranks, seen) for seen, ranks in by_evidence.items()]
