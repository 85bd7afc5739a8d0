"""The words for a watched command that has ended, where no rank is to blame."""

from launcher import protocol as p
from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState

_MOST_LINES = 8
_LONGEST_LINE = 238
_PROMPTLY = 2.0


def describe_success(state: AttemptState) -> str:
    text = "the command"
    if len(state.workers) > 1:
        text += f" on each of {len(state.workers)} hosts"
    text += f" finished in {wording.duration(state.took)}"
    if not state.ranks:
        return f"{text}, and no rank was seen"
    return f"{text}, with {wording.count(len(state.ranks), 'rank')}"


def doubt_about_the_cause(state: AttemptState) -> list[str]:
    """For a verdict that blames a rank. A script or a test may have expected that failure."""
    if state.has_outlived_its_ranks or state.went_on_for < _PROMPTLY:
        return []
    return [
        f"The command ran on for {wording.duration(state.went_on_for)} after that. "
        "If it expected this failure, it has failed for another reason: see its output."
    ]


def describe_failure(exited: p.Exited, state: AttemptState) -> list[str]:
    if exited.code < 0:
        how = f"was killed by {wording.signal_name(-exited.code)}"
    else:
        how = f"exited with code {exited.code}"
    if state.has_outlived_its_ranks:
        when = f"after it had gone on from a failure of {wording.ranks(sorted(state.failure_times()))}"
    elif state.roster.ranks_of(exited.worker):
        when = "and none of its ranks was seen to fail"
    else:
        when = "and no rank was seen there"
    host = state.plan.hosts[state.plan.workers[exited.worker].host_index].label
    printed = [line.rstrip("\r").rpartition("\r")[2] for line in exited.stderr.split("\n")]
    quoted = [wording.clip(wording.printable(line), _LONGEST_LINE) for line in printed if line.strip(" ^~")]
    return [f"the command on {host} {how}, {when}", *(f"| {line}" for line in quoted[-_MOST_LINES:])]
