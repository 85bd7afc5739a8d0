"""Guessing why ranks that should make the same calls have made different ones."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from launcher.diagnosis.evidence import RankSnapshot, Snapshots
from launcher.diagnosis.frames import Stack


class Reason(enum.Enum):
    """The likely reason why ranks made different calls. `render/parting.py` has the words for each."""

    LOGGED_METRIC = enum.auto()
    METRIC = enum.auto()
    CHECKPOINT = enum.auto()
    STATE_DICT = enum.auto()
    FORWARD = enum.auto()
    SHARDED_FORWARD = enum.auto()
    LONE_CALL = enum.auto()
    MONITORED_VALUE = enum.auto()
    SKIPPED_GROUP = enum.auto()
    FEWER_BATCHES = enum.auto()
    BATCHES_OR_BRANCH = enum.auto()
    """Fewer batches look the same as a call after which the other ranks have gone on to their next batch."""
    SKIPPED_STEP = enum.auto()
    FEWER_STEPS = enum.auto()
    """One of the two before, where batches are not counted."""
    UNUSED_PARAMETERS = enum.auto()


class Count(NamedTuple):
    """How far one rank has come in its training."""

    steps: int
    batches: int
    is_mid_step: bool
    """It is reducing the gradients for one more step."""


class Divergence(NamedTuple):
    """Why ranks made different calls, as far as their stacks and their counts of steps show it."""

    reason: Reason | None
    ranks: list[int]
    """The ranks that the reason is about."""
    counts: dict[int, Count]
    """By rank. Empty if they are all equal."""
    call: str = ""
    """The library function that only those ranks have called."""
    with_horovod: bool = False


ONE_RANK_CALLS = (Reason.LOGGED_METRIC, Reason.METRIC, Reason.CHECKPOINT, Reason.STATE_DICT, Reason.LONE_CALL)
FORWARDS = (Reason.FORWARD, Reason.SHARDED_FORWARD)
# Library functions that communicate without looking as if they did, as `file:function`.
_HIDDEN_COLLECTIVES = {
    Reason.LOGGED_METRIC: r"/logger_connector/result\.py:",
    Reason.METRIC: r"/torchmetrics/metric\.py:(sync|_sync_dist)$|/accelerate/accelerator\.py:gather_for_metrics$",
    Reason.STATE_DICT: r"/(torch|accelerate|deepspeed)/.*:(state_dict|get_(model_|optimizer_)?state_dict|full_tensor"
    r"|(full_)?optim_state_dict|consolidate_state_dict|summon_full_params|_zero3_consolidated_16bit_state_dict)$",
    Reason.FORWARD: r"/nn/parallel/distributed\.py:_pre_forward$|/nn/modules/batchnorm\.py:forward$",
    Reason.SHARDED_FORWARD: r"/deepspeed/runtime/zero/parameter_offload\.py:.*(forward|start_of)|/fsdp/.*pre_forward$",
    Reason.MONITORED_VALUE: r"/callbacks/(model_checkpoint|early_stopping)\.py:",
}
# These count only where the user calls them. A trainer also does so itself, on all ranks.
_CHECKPOINTS = (
    r":(save_(checkpoint|state|model|16bit_model|pretrained)|load_(checkpoint|state))$"
    r"|/checkpoint/.*:(save|load)$"
)
_GRADIENTS = (
    r"/torch/autograd/.*:(backward|_engine_run_backward)$"
    r"|/horovod/torch/optimizer\.py:|/deepspeed/.*:backward$"
)


def explain_divergence(
    sides: Sequence[Sequence[int]], stacks: Mapping[int, Stack], snapshots: Snapshots
) -> Divergence:
    """`stacks` has each rank's location of the call at which they parted. An empty one stands for DDP's own call."""
    counts = {rank: _count(snapshots[rank], stacks.get(rank)) for side in sides for rank in side}
    with_horovod = any((snapshots[rank].reached or {}).get("horovod") for rank in counts)
    shown: dict[int, Count] = {}
    if len(set(counts.values())) > 1 and any(any(count) for count in counts.values()):
        shown = counts
    calls = {reason: _callers(reason, stacks) for reason in (*ONE_RANK_CALLS[:-1], *FORWARDS)}
    lone = next(((r, found) for r, found in calls.items() if found and found.keys() < counts.keys()), None)
    by_counts = _by_counts(counts, stacks)
    # Ranks that have run out of batches go on to the epoch's metrics and checkpoint, and rightly so.
    # The counts are the same as for a call on one rank only, but that rank is nearly always the first.
    if by_counts and not (lone and 0 in lone[1] and _may_be_mid_epoch(by_counts[0], counts, lone[0])):
        reason, ranks = by_counts
        if reason in (Reason.FEWER_BATCHES, Reason.FEWER_STEPS) and all(rank in stacks for rank in ranks):
            reason = Reason.BATCHES_OR_BRANCH
        return Divergence(reason, ranks, shown, "", with_horovod)
    if lone:
        return Divergence(lone[0], sorted(lone[1]), shown, next(iter(lone[1].values())), with_horovod)
    if _callers(Reason.MONITORED_VALUE, stacks):
        return Divergence(Reason.MONITORED_VALUE, sorted(counts), shown)
    return Divergence(None, [], shown, "", with_horovod)


def explain_new_group(members: Mapping[int, tuple[int, ...]], snapshots: Snapshots) -> Divergence | None:
    """Finds ranks that skipped a call of `new_group`. `members` has the group that each stuck rank asked for."""
    numbers = {rank: snapshots[rank].groups_made for rank in members}
    calls = {(asked, numbers[rank]) for rank, asked in members.items()}

    def has_skipped(rank: int) -> bool:
        """Others make its group under a later number, or under its number a group that it is no member of."""
        for asked, number in calls:
            is_its_group = asked == members[rank]
            if is_its_group and number > numbers[rank]:
                return True
            if not is_its_group and number == numbers[rank] and rank not in asked:
                return True
        return False

    short = sorted(filter(has_skipped, members))
    return Divergence(Reason.SKIPPED_GROUP, short, {}) if short else None


def _may_be_mid_epoch(reason: Reason, counts: Mapping[int, Count], call: Reason) -> bool:
    """Whether the counts are just those of ranks that went on to their next step, while others made that call."""
    steps = [count.steps + count.is_mid_step for count in counts.values()]
    return reason is not Reason.SKIPPED_STEP and call not in FORWARDS and max(steps) - min(steps) <= 2


def _count(snapshot: RankSnapshot, stack: Stack | None) -> Count:
    now = snapshot.raised.stack if snapshot.raised else snapshot.stack or stack
    return Count(snapshot.steps or 0, snapshot.batches, bool(_function_in(now or (), _GRADIENTS)))


def _by_counts(counts: Mapping[int, Count], stacks: Mapping[int, Stack]) -> tuple[Reason, list[int]] | None:
    most_batches = max(count.batches for count in counts.values())
    steps = {rank: count.steps + count.is_mid_step for rank, count in counts.items()}
    if short := [rank for rank, count in counts.items() if count.batches < most_batches]:
        return Reason.FEWER_BATCHES, sorted(short)
    short = [rank for rank in steps if steps[rank] < max(steps.values())]
    if short and (most_batches or any(count.steps for count in counts.values())):
        reason = Reason.SKIPPED_STEP if most_batches else Reason.FEWER_STEPS
        return reason, sorted(short)
    past = [rank for rank, count in counts.items() if not count.is_mid_step and stacks.get(rank) != ()]
    if most_batches and 0 < len(past) < len(counts):
        return Reason.UNUSED_PARAMETERS, sorted(past)
    return None


def _callers(reason: Reason, stacks: Mapping[int, Stack]) -> dict[int, str]:
    found = {}
    for rank, stack in stacks.items():
        below = next((stack[:n] for n, frame in enumerate(stack) if frame.is_users), stack)
        if reason is Reason.CHECKPOINT:
            found[rank] = _function_in(below[-3:], _CHECKPOINTS)  # decorators may stand in between
        else:
            found[rank] = _function_in(below, _HIDDEN_COLLECTIVES[reason])
    return {rank: function for rank, function in found.items() if function}


def _function_in(stack: Stack, pattern: str) -> str:
    """The outermost library function that matches."""
    matching = (f for f in reversed(stack) if not f.is_users and re.search(pattern, f"{f.file}:{f.function}"))
    return next((frame.function for frame in matching), "")
