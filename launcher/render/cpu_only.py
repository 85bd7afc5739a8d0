"""GPU workers whose torch runs on the CPU, in words."""

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.cpu_only import OnCpu, is_driver_too_old, ranks_on_the_cpu, reason_for
from launcher.diagnosis.events import PerformanceWarning
from launcher.diagnosis.evidence import CpuOnly
from launcher.render import drivers

_KIND = "on-cpu"


def cpu_finding(finding: OnCpu, state: AttemptState) -> PerformanceWarning:
    """The finding as it is recorded."""
    plan = state.planned
    indices = sorted({state.roster.host_of(rank) for rank in finding.ranks})
    hosts = wording.some([plan.hosts[index].label for index in indices], 3)
    who = "tasks" if state.reuses_workers else wording.ranks(finding.ranks)
    lines = [f"torch runs on the CPU, and not on the GPU, in {who} on {hosts}", *_why(finding.seen, hosts)]
    return PerformanceWarning(_KIND, "\n  ".join(lines), finding.ranks, None, None)


def closing_remark(state: AttemptState) -> str:
    """Returns what to add to "2 workers finished in 3 s" if they were given GPUs but ran on the CPU."""
    if state.reuses_workers:
        was_found = any(warning.kind == _KIND for warning in state.performance_warnings)
        return ", but torch ran on the CPU in some or all of them" if was_found else ""
    ranks = ranks_on_the_cpu(state)
    if not ranks:
        return ""
    if len(ranks) == len(state.ranks):
        return ", but torch ran on the CPU"
    return f", but torch ran on the CPU in {wording.ranks(ranks)}"


def _why(seen: CpuOnly, hosts: str) -> list[str]:
    reason = reason_for(seen)
    if reason == "cpu-build":
        return [
            f"torch {seen.torch} is a CPU build.",
            "Install a build for the GPU, or choose another Python with --python. To use the CPU, pass --cpu.",
        ]
    if reason == "cuda-failed":
        if is_driver_too_old(seen):
            return drivers.old_driver(seen.driver, hosts, seen.torch)
        known = drivers.explain_failed_start(seen.complaint, hosts, seen.torch)
        return known or [f"torch could not start CUDA: {seen.complaint}"]
    unused = "has put no tensor on the GPU" if seen.has_started_cuda else "has not started CUDA"
    return [
        f"So far the optimizer's parameters are on the CPU, and torch {unused}.",
        "Check which device the script chooses, and that it moves the model there. To use the CPU, pass --cpu.",
    ]
