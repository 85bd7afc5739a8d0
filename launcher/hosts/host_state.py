"""What the launcher knows of one agent, and what changes that. `link.py` carries out the actions."""

import enum


class HostState(enum.Enum):
    """Whether the launcher hears an agent, and if not, what it knows of its end."""

    OPENING = enum.auto()  # no Hello yet
    HEARD = enum.auto()
    SILENT = enum.auto()  # its stream is closed or quiet, which says nothing about its workers
    LOST = enum.auto()  # silent, and its neighbours have lost it too
    LEFT = enum.auto()  # it ended its workers, handed everything in, and exited
    DEAD = enum.auto()  # its host shows that it is gone, and it left no word
    CLOSED = enum.auto()  # the launcher has done with it


class Trigger(enum.Enum):
    """What can happen to a link."""

    HEAR = enum.auto()
    MISS = enum.auto()
    WITNESS = enum.auto()
    FAREWELL = enum.auto()
    PROOF_OF_DEATH = enum.auto()
    CLOSE = enum.auto()


class Action(enum.Enum):
    """What a link does as it changes its state."""

    REDIAL = enum.auto()
    FAIL_REQUESTS = enum.auto()
    HANG_UP = enum.auto()


_S, _T, _A = HostState, Trigger, Action
ALIVE = (_S.OPENING, _S.HEARD, _S.SILENT, _S.LOST)
"""The states in which the agent may still exist."""
_END = (_A.FAIL_REQUESTS, _A.HANG_UP)

# What is not listed changes nothing. A lost host is still dialled, so that its return is noticed.
TRANSITIONS: dict[tuple[HostState, Trigger], tuple[HostState, tuple[Action, ...]]] = {
    (_S.OPENING, _T.HEAR): (_S.HEARD, ()),
    (_S.HEARD, _T.MISS): (_S.SILENT, (_A.REDIAL,)),
    (_S.SILENT, _T.HEAR): (_S.HEARD, ()),
    (_S.SILENT, _T.WITNESS): (_S.LOST, (_A.FAIL_REQUESTS,)),
    (_S.LOST, _T.HEAR): (_S.HEARD, ()),
    **{(state, _T.FAREWELL): (_S.LEFT, (_A.FAIL_REQUESTS,)) for state in ALIVE},
    **{(state, _T.PROOF_OF_DEATH): (_S.DEAD, _END) for state in ALIVE},
    **{(state, _T.CLOSE): (_S.CLOSED, _END) for state in (*ALIVE, _S.LEFT, _S.DEAD)},
}


def step(state: HostState, trigger: Trigger) -> tuple[HostState, tuple[Action, ...]]:
    """The next state, and what is to be done on the way."""
    return TRANSITIONS.get((state, trigger), (state, ()))
