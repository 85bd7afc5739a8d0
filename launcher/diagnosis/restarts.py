"""Whether another attempt is worth making, and after what pause."""

import signal
from collections.abc import Container, Sequence
from typing import NamedTuple

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.outcome import Verdict

_AT_ONCE = 60.0
_REPEATS = 3
_SETTLED = 600.0
_TRAINED = 10.0
_LONGEST_PAUSE = 60.0


class Ended(NamedTuple):
    verdict: Verdict
    seconds: float
    steps: int
    survivors: bool
    training_seconds: float = 0.0

    @staticmethod
    def of(state: AttemptState, verdict: Verdict) -> "Ended":
        steps = max(facts.figures.steps or 0 for facts in state.ranks)
        survivors = any(swept.survivors for swept in state.sweeps.values())
        training = (state.training_seconds or 0.0) if steps else 0.0
        return Ended(verdict, state.latest_at - state.began_at, steps, survivors, training)


def may_restart(history: Sequence[Ended], max_restarts: int) -> bool:
    return len(history) <= max_restarts and history[-1].verdict.outcome in ("failed", "stalled", "host-lost")


def objection(history: Sequence[Ended], final_codes: Container[int] = ()) -> str:
    """Why not, though restarts remain."""
    if (code := history[-1].verdict.exit_code) in final_codes:
        return f"--no-restart-on names its exit code, {code}"
    if history[-1].survivors:
        return "processes of the last attempt are still running"
    recent = history[-_REPEATS:]
    # SIGKILL comes from outside, and says nothing about the script.
    errors = {
        each.verdict.signature if each.verdict.exit_code != 128 + signal.SIGKILL else "" for each in recent
    }
    at_once = all(
        each.seconds < _AT_ONCE or (not each.steps and each.seconds < _SETTLED) for each in recent[1:]
    )
    if len(recent) == _REPEATS and len(errors) == 1 and "" not in errors and at_once:
        return f"the same error came at once, {_REPEATS} times in a row"
    return ""


def pause(history: Sequence[Ended]) -> float:
    """None after a first failure; then it doubles, until an attempt has trained or has run for a good while.

    It is there to outlast whatever keeps a job from starting, such as a file server that is down.
    """
    streak = 0
    for each in reversed(history[1:]):
        if each.seconds >= _SETTLED or each.training_seconds >= _TRAINED:
            break
        streak += 1
    return min(_LONGEST_PAUSE, 2.0 ** min(streak - 1, 10)) if streak else 0.0
