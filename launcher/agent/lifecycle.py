"""An agent's states, and what moves it from one to the next."""

from __future__ import annotations

import enum


class AgentState(enum.Enum):
    """Where an agent is between its start and its exit."""

    IDLE = "idle"  # no attempt has begun
    RUNNING = "running"
    STOPPING = "stopping"  # tearing down, and ready for another attempt afterwards
    STOPPED = "stopped"
    ENDING = "ending"  # tearing down, and leaving afterwards
    LEAVING = "leaving"  # handing its last reports to the launcher, or to a file
    DISMISSED = "dismissed"  # tearing down, with nobody to report to
    GONE = "gone"


class Trigger(enum.Enum):
    """What can happen to an agent."""

    BEGIN = enum.auto()  # the launcher begins an attempt
    STOP = enum.auto()  # the workers are to end, and the agent is to stay
    END = enum.auto()  # the agent has decided to end its workers and leave
    DISMISS = enum.auto()  # the launcher needs the agent no more
    TORN_DOWN = enum.auto()
    TEARDOWN_FAILED = enum.auto()  # by a fault of ours, so workers may still be alive
    HANDED_IN = enum.auto()  # its last reports are safe, or wanted by nobody


class Action(enum.Enum):
    """What an agent does on its way to the next state."""

    JOIN = enum.auto()
    REPORT_ENDING = enum.auto()
    TEAR_DOWN = enum.auto()
    HURRY = enum.auto()
    SAY_FAREWELL = enum.auto()
    EXIT = enum.auto()


_S, _T, _A = AgentState, Trigger, Action

# What is not listed changes nothing. So no attempt can begin while the last one's workers may be alive.
TRANSITIONS: dict[tuple[AgentState, Trigger], tuple[AgentState, tuple[Action, ...]]] = {
    (_S.IDLE, _T.BEGIN): (_S.RUNNING, (_A.JOIN,)),
    (_S.IDLE, _T.END): (_S.LEAVING, (_A.REPORT_ENDING, _A.SAY_FAREWELL)),
    (_S.IDLE, _T.DISMISS): (_S.GONE, (_A.EXIT,)),
    (_S.RUNNING, _T.STOP): (_S.STOPPING, (_A.TEAR_DOWN,)),
    (_S.RUNNING, _T.END): (_S.ENDING, (_A.REPORT_ENDING, _A.TEAR_DOWN)),
    (_S.RUNNING, _T.DISMISS): (_S.DISMISSED, (_A.TEAR_DOWN,)),
    (_S.STOPPING, _T.STOP): (_S.STOPPING, (_A.HURRY,)),
    (_S.STOPPING, _T.END): (_S.ENDING, (_A.REPORT_ENDING, _A.HURRY)),
    (_S.STOPPING, _T.DISMISS): (_S.DISMISSED, ()),
    (_S.STOPPING, _T.TORN_DOWN): (_S.STOPPED, ()),
    (_S.STOPPED, _T.BEGIN): (_S.RUNNING, (_A.JOIN,)),
    (_S.STOPPED, _T.END): (_S.LEAVING, (_A.REPORT_ENDING, _A.SAY_FAREWELL)),
    (_S.STOPPED, _T.DISMISS): (_S.GONE, (_A.EXIT,)),
    (_S.ENDING, _T.STOP): (_S.ENDING, (_A.HURRY,)),
    (_S.ENDING, _T.DISMISS): (_S.DISMISSED, ()),
    (_S.ENDING, _T.TORN_DOWN): (_S.LEAVING, (_A.SAY_FAREWELL,)),
    (_S.LEAVING, _T.DISMISS): (_S.GONE, (_A.EXIT,)),
    (_S.LEAVING, _T.HANDED_IN): (_S.GONE, (_A.EXIT,)),
    (_S.DISMISSED, _T.TORN_DOWN): (_S.GONE, (_A.EXIT,)),
    # An agent that cannot end its workers exits. Its keeper then ends them, as after a crash.
    (_S.STOPPING, _T.TEARDOWN_FAILED): (_S.GONE, (_A.EXIT,)),
    (_S.ENDING, _T.TEARDOWN_FAILED): (_S.GONE, (_A.EXIT,)),
    (_S.DISMISSED, _T.TEARDOWN_FAILED): (_S.GONE, (_A.EXIT,)),
}


def step(state: AgentState, trigger: Trigger) -> tuple[AgentState, tuple[Action, ...]]:
    """The next state, and what is to be done on the way."""
    return TRANSITIONS.get((state, trigger), (state, ()))
