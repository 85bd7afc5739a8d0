"""What is said, while the job runs, about each finding."""

from launcher import wording
from launcher.common.protocol import Message
from launcher.planning.model import Plan
from launcher.watch import stacks
from launcher.watch.events import Recovered, Slow, Stalled


def announcement(finding: Message, plan: Plan) -> tuple[str, str] | None:
    """The text and its level."""
    if isinstance(finding, Stalled) and finding.details:
        return f"{finding.text}\n{finding.details}", "warning"
    if isinstance(finding, Recovered):
        return f"recovered: the stall is over after {wording.duration(finding.seconds)}", ""
    if isinstance(finding, Slow):
        return describe_slow(finding, plan), "warning"
    return None


def describe_slow(slow: Slow, plan: Plan) -> str:
    cost = f"{slow.share:.0%} of their time"
    if slow.step_seconds:
        step = slow.step_seconds
        cost += f", about {wording.duration(slow.share * step)} of each {wording.duration(step)} step"
    where = f"\n  its extra time goes to {stacks.short(slow.line)}" if slow.line else ""
    who = f"rank {slow.rank} ({stacks.whereabouts(plan, slow.rank, None)})"
    return f"{who} is slow\n  the others wait for it {cost}{where}"
