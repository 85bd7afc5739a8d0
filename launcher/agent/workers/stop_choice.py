"""Who gets the first signal when a watched command is stopped. It goes to whoever will save the job's state."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    """A rank or one of its ancestors, and what it does with signals."""

    pid: int
    is_shell: bool = False
    is_python: bool = False
    handles: frozenset[int] = frozenset()
    ignores: frozenset[int] = frozenset()
    is_in_the_foreground: bool = True
    """Whether it is in the command's process group, which a terminal's Ctrl-C would reach."""


class FirstSignal(NamedTuple):
    """The signal, and the pids that get it. The rest of the command is ended when those have gone."""

    signum: int
    pids: set[int]


def choose(lines: Sequence[Sequence[Candidate]], asked_by: int | None) -> FirstSignal:
    """Each line is a rank, followed by its ancestors.

    `asked_by` is the user's signal. It is None for a job that has failed or hangs, and will save nothing more.
    """
    ranks = [line[0] for line in lines]
    to_the_ranks = FirstSignal(signal.SIGTERM, {rank.pid for rank in ranks})
    if asked_by is None or any(signal.SIGTERM in rank.handles for rank in ranks):
        return to_the_ranks
    if forwarders := _forwarding_shells(lines):
        return FirstSignal(signal.SIGTERM, forwarders)
    if asked_by == signal.SIGINT:  # as without us, so that `except KeyboardInterrupt` saves
        pids = {each.pid for line in lines for each in _reached_by_ctrl_c(line)}
        return FirstSignal(signal.SIGINT, pids) if pids else to_the_ranks
    # A parent may tell its ranks to save in some other way.
    return FirstSignal(signal.SIGTERM, {_nearest_python_that_handles_it(line).pid for line in lines})


def _reached_by_ctrl_c(line: Sequence[Candidate]) -> list[Candidate]:
    """The outermost shells are left out, to be held. One below `make` is not, since that waits for it."""
    reached = [each for each in line if each.is_in_the_foreground and signal.SIGINT not in each.ignores]
    while reached and reached[-1].is_shell:
        reached.pop()
    return reached


def _forwarding_shells(lines: Sequence[Sequence[Candidate]]) -> set[int]:
    """Those with a trap, above a rank that saves on SIGUSR1 or SIGUSR2."""
    found = set()
    for rank, *ancestors in lines:
        shells = [each.pid for each in ancestors if each.is_shell and signal.SIGTERM in each.handles]
        if rank.handles & {signal.SIGUSR1, signal.SIGUSR2}:
            found.update(shells[:1])
    return found


def _nearest_python_that_handles_it(line: Sequence[Candidate]) -> Candidate:
    """The rank itself, if there is none."""
    return next((each for each in line if each.is_python and signal.SIGTERM in each.handles), line[0])
