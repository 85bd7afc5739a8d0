"""A run's phases, and what moves it from one to the next. `run.py` does each phase's work."""

import enum


class RunPhase(enum.Enum):
    """Where a run is in its life."""

    NEW = enum.auto()
    CONNECTING = enum.auto()  # starting an agent on each host
    PREPARING = enum.auto()  # plan, GPU claims, reachability tests and ports
    RUNNING = enum.auto()
    EXAMINING = enum.auto()  # asking the ranks about a failure, while they can still answer
    STOPPING = enum.auto()  # until every host is torn down, or given up on
    PAUSING = enum.auto()  # the back-off before a restart
    RECOVERING = enum.auto()  # until each index in the plan has a clean host with an agent
    OVER = enum.auto()


class Trigger(enum.Enum):
    """What can end a phase."""

    LAUNCH = enum.auto()
    TAKE_OVER = enum.auto()
    DONE = enum.auto()  # the phase's work
    RESTART = enum.auto()  # the attempt failed, and another is due
    HOST_TROUBLE = enum.auto()  # a host failed while a restart was being prepared
    GIVE_UP = enum.auto()
    INTERRUPT = enum.auto()  # a signal, or `launch stop`
    SUPERSEDED = enum.auto()  # another launcher has taken the run over


class Action(enum.Enum):
    """What the supervisor does as it changes its phase."""

    BEGIN_ATTEMPT = enum.auto()
    ADOPT_ATTEMPT = enum.auto()
    STOP_WORKERS = enum.auto()
    CANCEL_WORK = enum.auto()
    LET_GO = enum.auto()  # of the hosts, without ending anything there


_P, _T, _A = RunPhase, Trigger, Action
WITH_WORKERS = (_P.RUNNING, _P.EXAMINING, _P.STOPPING)
_WITHOUT_WORKERS = (_P.NEW, _P.CONNECTING, _P.PREPARING, _P.PAUSING, _P.RECOVERING)

# What is not listed changes nothing.
TRANSITIONS: dict[tuple[RunPhase, Trigger], tuple[RunPhase, tuple[Action, ...]]] = {
    (_P.NEW, _T.LAUNCH): (_P.CONNECTING, ()),
    (_P.NEW, _T.TAKE_OVER): (_P.RUNNING, (_A.ADOPT_ATTEMPT,)),
    (_P.CONNECTING, _T.DONE): (_P.PREPARING, ()),
    (_P.PREPARING, _T.DONE): (_P.RUNNING, (_A.BEGIN_ATTEMPT,)),
    (_P.PREPARING, _T.HOST_TROUBLE): (_P.RECOVERING, ()),
    (_P.RUNNING, _T.DONE): (_P.EXAMINING, ()),
    (_P.EXAMINING, _T.DONE): (_P.STOPPING, ()),
    (_P.STOPPING, _T.DONE): (_P.OVER, ()),
    (_P.STOPPING, _T.RESTART): (_P.PAUSING, ()),
    (_P.PAUSING, _T.DONE): (_P.RECOVERING, ()),
    (_P.RECOVERING, _T.DONE): (_P.PREPARING, ()),
    **{(phase, _T.GIVE_UP): (_P.OVER, ()) for phase in _WITHOUT_WORKERS},
    **{(phase, _T.INTERRUPT): (_P.OVER, (_A.CANCEL_WORK,)) for phase in _WITHOUT_WORKERS},
    **{(phase, _T.INTERRUPT): (phase, (_A.STOP_WORKERS,)) for phase in WITH_WORKERS},
    **{
        (phase, _T.SUPERSEDED): (_P.OVER, (_A.CANCEL_WORK, _A.LET_GO))
        for phase in (*WITH_WORKERS, *_WITHOUT_WORKERS)
    },
}


def step(phase: RunPhase, trigger: Trigger) -> tuple[RunPhase, tuple[Action, ...]]:
    """The next phase, and what is to be done on the way."""
    return TRANSITIONS.get((phase, trigger), (phase, ()))
