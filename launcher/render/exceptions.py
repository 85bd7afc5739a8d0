"""Exceptions that a rank is handling while it waits for its peers, in words."""

from launcher import wording
from launcher.diagnosis.evidence import Error, Snapshots
from launcher.render import stacks

HELD_BACK = (
    "That exception came first. It is delayed by a collective in a `finally` or `except` block, which the other "
    "ranks never reach: move that call out of the block."
)


def describe_error(error: Error) -> str:
    text = wording.clip(error.message.splitlines()[0], 200)
    if frame := stacks.own_frame(error.stack):
        text += f", raised in {stacks.short(frame)}"
    return text


def also_handling(snapshots: Snapshots, world_size: int) -> list[str]:
    """The exceptions of ranks that wait for their peers. Those may be harmless, but must not be lost."""
    errors = {rank: describe_error(each.handling) for rank, each in snapshots.items() if each.handling}
    if len(errors) >= world_size:
        return []
    groups = stacks.group_by(errors)[:2]
    return [f"An exception is being handled in {wording.ranks(ranks)}: {error}" for error, ranks in groups]
