"""Which explanation an error gets."""

import signal

import pytest

from launcher import protocol as p
from launcher.diagnosis.events import Began, Event
from launcher.diagnosis.judge import judge
from launcher.diagnosis.workload_states import state_for
from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.render.explanations import explain
from launcher.render.explanations.topics import Topic

PLAN = make_plan([Host("a", slots=1)], [None], PlanOptions(cpu=True))


def topic_of(stderr, code=1):
    state = state_for(PLAN, Event(0, None, Began(0, 30, None, [], PLAN.to_json())))
    state.apply(Event(1, 0, p.Exited(0, code, False, stderr, 0, {})))
    (failure,) = judge(state).grounds.failures
    explanation = explain(failure, state)
    return explanation and explanation.topic


@pytest.mark.parametrize(
    ("stderr", "topic"),
    [
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", Topic.GPU_FAULT),
        ("torch.OutOfMemoryError: CUDA out of memory.", Topic.GPU_OUT_OF_MEMORY),
        ("RuntimeError: CUDA error: out of memory\nCuda failure 2 'out of memory'", Topic.NCCL_OUT_OF_MEMORY),
        ("RuntimeError: CUDA error: invalid device ordinal", Topic.NO_SUCH_DEVICE),
        ("RuntimeError: Expected to mark a variable ready only once.", Topic.DDP_READY_TWICE),
        ("OSError: [Errno 28] No space left on device", Topic.FAILED_WRITE),
        ("OSError: [Errno 98] Address already in use", Topic.PORT_IN_USE),
        ("EOFError: EOF when reading a line", Topic.UNANSWERED_QUESTION),
        ("EOFError: Ran out of input", None),
        ("ModuleNotFoundError: No module named 'absent'", Topic.MISSING_MODULE),
        ("ValueError: bad", None),
    ],
)
def test_an_error_gets_the_first_explanation_that_fits(stderr, topic):
    assert topic_of(stderr) is topic


@pytest.mark.parametrize(
    ("signum", "topic"),
    [(signal.SIGKILL, Topic.KILLED), (signal.SIGBUS, Topic.SHARED_MEMORY), (signal.SIGSEGV, Topic.SEGFAULT)],
)
def test_a_death_by_a_signal_is_explained(signum, topic):
    assert topic_of("", -signum) is topic
