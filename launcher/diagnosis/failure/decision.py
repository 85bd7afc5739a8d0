"""Which of the events that could have ended an attempt decides its verdict."""

import signal
from collections.abc import Container, Sequence

from launcher import protocol as p
from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Event, Interrupted, Stalled, Unwinding
from launcher.diagnosis.failure.causes import Failure


def outside_cause(state: AttemptState, found: Sequence[Failure]) -> Event | None:
    """The stop, stall or lost host that ended the attempt; None if it was a worker's own failure."""
    # A scheduler sends SIGTERM to every process at once, and a worker may be the first to act on it.
    if (
        found
        and found[0].exit_code == 128 + signal.SIGTERM
        and (stop := next(filter(_is_stop, state.causes), None))
    ):
        return stop
    own = {failure.rank for failure in found if failure.certain and not failure.is_consequence}
    for cause in state.causes:
        if isinstance(cause.what, p.Exited | p.Raised | Unwinding):
            if own.intersection(state.ranks_behind(cause.what)):
                break
        # Below a watched command, nothing may have ended the ranks that wait for one that has crashed.
        elif isinstance(cause.what, Stalled) and _failed_before(cause, own, state):
            break
        # An error that only speaks of a peer yields to a lost host, but a late Ctrl-C hides nothing.
        elif cause is state.causes[0] or not isinstance(cause.what, Interrupted):
            return cause
    return None


def exit_without_a_culprit(state: AttemptState, found: Sequence[Failure]) -> p.Exited | None:
    """The exit of a watched command that has failed by itself. Its ranks may have failed for want of it since."""
    first = state.causes[0]
    if not isinstance(first.what, p.Exited):
        return None
    is_explained = any(
        each.certain and (each.time <= first.time or not each.is_consequence) for each in found
    )
    return None if is_explained and not state.has_outlived_its_ranks else first.what


def _failed_before(event: Event, ranks: Container[int], state: AttemptState) -> bool:
    return any(rank in ranks and time < event.time for rank, time in state.failure_times().items())


def _is_stop(cause: Event) -> bool:
    return isinstance(cause.what, Interrupted) or (
        isinstance(cause.what, p.Ending) and cause.what.reason == "terminated"
    )
