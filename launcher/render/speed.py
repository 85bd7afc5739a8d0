"""Findings about a job's speed in words: what it is, what it costs, where, and what to change."""

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import PerformanceWarning
from launcher.diagnosis.evidence import TimedLine
from launcher.diagnosis.frames import Frame
from launcher.diagnosis.roster import Roster
from launcher.diagnosis.speed import findings as f
from launcher.diagnosis.speed.split import NAMES
from launcher.render import stacks
from launcher.render.hardware import evidence_for
from launcher.render.split import HEADINGS

_LEAK = "Look for tensors that are kept from step to step, such as a loss that is stored without .item()."


def as_performance_warning(finding: f.SpeedFinding, state: AttemptState) -> PerformanceWarning:
    """The finding as it is recorded: in words, which later releases can still show."""
    roster = state.roster
    if isinstance(finding, f.InputBound):
        kind, lines = "input", _input(finding, roster)
    elif isinstance(finding, f.GarbageBound):
        kind, lines = "gc", _garbage(finding, roster)
    elif isinstance(finding, f.Rotation):
        kind, lines = "rotation", _rotation(finding)
    elif isinstance(finding, f.Slowdown):
        kind, lines = "slowdown", _slowdown(finding, state)
    elif isinstance(finding, f.SlowDevice):
        kind, lines = "device", _device(finding, state)
    elif isinstance(finding, f.SlowLink):
        kind, lines = "link", _link(finding, state)
    else:
        kind, lines = finding.resource, _filling(finding, roster)
    text = "\n  ".join(lines)
    ranks = getattr(finding, "ranks", [])
    line = list(finding.line[:3]) if finding.line else None
    if isinstance(finding, f.Filling):
        return PerformanceWarning(kind, text, ranks, None, line, round(finding.seconds_left))
    return PerformanceWarning(kind, text, ranks, round(finding.share, 3), line)


def _cost(share: float, step_seconds: float | None) -> str:
    if not step_seconds:
        return f"{share:.0%} of the time"
    part = wording.duration(share * step_seconds)
    whole = wording.duration(step_seconds)
    return f"{share:.0%} of the time, about {part} of each {whole} step"


def _at(lead: str, line: TimedLine | None) -> list[str]:
    return [f"{lead} {stacks.short(Frame(*line[:3]))}"] if line else []


def _who(ranks: list[int], roster: Roster) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]} ({stacks.whereabouts(roster, ranks[0], None)})"
    hosts = dict.fromkeys(roster.host_label(rank) for rank in ranks)
    return f"{wording.ranks(ranks)} ({wording.some(list(hosts), 3)})"


def _input(found: f.InputBound, roster: Roster) -> list[str]:
    who = "every rank" if roster.world_size > 1 else "the worker"
    return [
        f"data loading slows down {who}",
        f"fetching batches takes {_cost(found.share, found.step_seconds)}",
        *_at("the batches are fetched in", found.line),
        "Give the DataLoader more num_workers, with persistent_workers, or prepare the data in advance.",
    ]


def _garbage(found: f.GarbageBound, roster: Roster) -> list[str]:
    cost = f"it costs {_cost(found.share, found.step_seconds)}"
    if found.share >= 1.5 * found.own_share:
        lines = [
            "the slowest rank changes from step to step, because of Python's garbage collection",
            cost,
            f"each rank collects for {found.own_share:.0%} of the time, and the others wait meanwhile",
        ]
    else:
        lines = ["Python's garbage collection slows down the job", cost]
    remedy = "Call gc.freeze() once the model and the data are loaded."
    if roster.world_size > 1:
        remedy += " Or call gc.disable(), and then gc.collect() at the same step on all ranks."
    return [*lines, *_at("it happens most often in", found.line), remedy]


def _rotation(found: f.Rotation) -> list[str]:
    if found.is_uneven_work:
        remedy = (
            "The ranks' work differs, as with uneven sequence lengths. "
            "Batch by length or by tokens, or pack sequences."
        )
    else:
        remedy = "Look for work that varies from step to step, such as uneven reads, and even it out or prefetch it."
    return [
        "the slowest rank changes from step to step, and the others wait for it",
        f"that costs {_cost(found.share, found.step_seconds)}",
        *_at("the ranks' own time goes mostly to", found.line),
        remedy,
    ]


def _slowdown(found: f.Slowdown, state: AttemptState) -> list[str]:
    remedies = (
        "Check the disk or server that has the data, and whether other jobs have taken the CPUs.",
        "Unless the work has grown on purpose, look for something that piles up there, and for other jobs on the host.",
        "Check the network for other traffic. `launch check --speed` tests each link.",
        "Save less often, or to a faster disk.",
        "Look for objects that pile up, or call gc.freeze().",
    )
    where = f"the extra time goes to {HEADINGS[NAMES[found.phase]]}"
    if found.ranks:
        where += f" in {_who(found.ranks, state.roster)}"
    before = wording.duration(found.before)
    after = wording.duration(found.after)
    ago = wording.duration(found.seconds_ago)
    return [
        f"steps have slowed from {before} to {after}, since about step {found.since_step:,} ({ago} ago)",
        *(_at(f"{where}, at", found.line) or [where]),
        *evidence_for(found.ranks or range(state.roster.world_size), state),
        remedies[found.phase],
    ]


def _device(found: f.SlowDevice, state: AttemptState) -> list[str]:
    who = _who(found.ranks, state.roster)
    headline = f"the GPU of {who} is slow"
    if len(found.ranks) > 1:
        headline = f"the GPUs of {who} are slow"
    return [
        headline,
        f"the same part of a step takes {found.factor - 1:.0%} longer there",
        f"the others wait {_cost(found.share, found.step_seconds)}",
        *_at("they wait at", found.line),
        *evidence_for(found.ranks, state),
        "If it has no more work than the others, run without that GPU. `launch check --speed` compares GPUs.",
    ]


def _link(found: f.SlowLink, state: AttemptState) -> list[str]:
    lines = [
        "the link between the ranks is slow: even the rank that arrives last waits for the transfer",
        f"that costs {_cost(found.share, found.step_seconds)}",
    ]
    if found.transfer_seconds:
        took = wording.duration(found.transfer_seconds)
        rate = wording.size(found.bytes / found.transfer_seconds)
        lines.append(f"exchanging {wording.size(found.bytes)} of gradients takes {took}, which is {rate}/s")
    return [
        *lines,
        *_at("they wait at", found.line),
        *evidence_for(range(state.roster.world_size), state, kinds=("pcie",)),
        "Test the links with `launch check --speed`, choose another --interface, or accumulate gradients.",
    ]


def _filling(found: f.Filling, roster: Roster) -> list[str]:
    if found.ranks:
        subject = "GPU memory" if found.resource == "gpu-memory" else "memory"
        headline = f"the {subject} of {_who(found.ranks, roster)} grows steadily"
        remedy = _LEAK
    else:
        headline = f"{roster.plan.hosts[found.host].label}: {found.name} is filling"
        if found.name == "/dev/shm":
            remedy = "Check whether the script keeps batches from a DataLoader, or enlarge /dev/shm."
        elif found.resource == "disk" and not found.name.startswith("/"):
            remedy = "Keep fewer checkpoints, make room, or write to another disk."
        else:
            remedy = (
                "The workers themselves do not grow. Look at their DataLoader's workers, and at other jobs."
            )
    return [
        headline,
        f"usage has grown by {wording.size(found.rate * 60)} per minute for {wording.duration(found.seconds)}",
        f"at that rate, the remaining {wording.size(found.free)} will last {wording.duration(found.seconds_left)}",
        *_at("checkpoints are written at", found.line),
        remedy,
    ]
