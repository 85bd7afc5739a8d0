"""Whatever a correct program does, the watchdog does not end it. Given one fault, it names no other rank."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.marks import repeat
from support.model import Model
from support.programs import Step, make_program

from launcher.diagnosis.events import Began, Event, Examined, Stalled, Unwinding
from launcher.diagnosis.watchdog import Watchdog
from launcher.diagnosis.workload_states import state_for
from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.protocol import Exited
from launcher.render.findings import as_event

seeds = st.integers(0, 2**32)
SETTINGS = [
    ("gloo", True, False),
    ("nccl", True, False),
    repeat("gloo", False, False),
    repeat("nccl", True, True),
    repeat("nccl", False, False),
]
each_setting = pytest.mark.parametrize(("backend", "recorder", "timing"), SETTINGS)


def run(model, rng, share=0.0):
    """Makes moves in a random order until none is left.

    Returns some moments, the last among them: each rank's snapshot then, and whether it had exited.
    """
    history = []
    while True:
        moves = list(model.moves())
        if not moves or rng.random() < share:
            history.append([(model.snapshot(rank), model.has_exited(rank)) for rank in model.ranks])
        if not moves:
            return history
        rng.choice(moves)()


def finding_on(moment):
    """What a watchdog without --stall-timeout makes of ranks that have all stood still for a long time."""
    plan = make_plan([Host("a", slots=len(moment))], [None], PlanOptions(cpu=True))
    state = state_for(plan, Event(0, None, Began(0, 30, None, [], plan.to_json())))
    for snapshot, has_exited in moment:
        if has_exited:
            state.apply(Event(1, 0, Exited(snapshot["rank"], 0, False, "", 0, {"last": snapshot})))
    seen = Examined([snapshot for snapshot, has_exited in moment if not has_exited], [], [])
    findings = [as_event(each, state) for each in Watchdog(state).examine(2000, seen)]
    assert not any(isinstance(each, Unwinding) for each in findings)
    return next((each for each in findings if isinstance(each, Stalled)), None)


@each_setting
@given(seed=seeds)
def test_a_correct_program_is_never_ended(backend, recorder, timing, seed):
    rng = random.Random(seed)
    history = run(Model(make_program(rng), backend, recorder, timing), rng, share=0.1)
    assert all(has_exited for _, has_exited in history[-1])
    ranks = range(len(history[0]))
    # Ranks answer at different moments, which here may be far apart.
    moments = [*rng.choices(history, k=4), *([rng.choice(history)[rank] for rank in ranks] for _ in range(2))]
    for stall in filter(None, map(finding_on, moments)):
        assert not stall.ending and "can never meet" not in stall.text and "cannot go on" not in stall.details


def with_fault(seed, kind, *setting):
    rng = random.Random(seed)
    program = make_program(rng)
    rank = rng.randrange(len(program.steps))
    model = Model(program, *setting, (kind, rank, rng.randrange(len(program.steps[rank]))))
    last = run(model, rng)[-1]
    is_waited_for = any(not has_exited for each, (_, has_exited) in enumerate(last) if each != rank)
    return rank, finding_on(last), is_waited_for


@each_setting
@given(seed=seeds, kind=st.sampled_from(["asleep", "spins", "silent", "exits", "device"]))
def test_one_fault_never_gets_another_rank_named(backend, recorder, timing, seed, kind):
    rank, stall, _ = with_fault(seed, kind, backend, recorder, timing)
    assert stall is None or set(stall.culprits) <= {rank}, stall.text


@pytest.mark.parametrize(("backend", "recorder", "timing"), SETTINGS[:4])
@given(seed=seeds, kind=st.sampled_from(["asleep", "exits"]))
def test_a_rank_that_others_wait_for_is_named(backend, recorder, timing, seed, kind):
    rank, stall, is_waited_for = with_fault(seed, kind, backend, recorder, timing)
    assert not is_waited_for or (stall and stall.culprits == [rank])


@given(seed=seeds)
def test_with_timing_a_device_that_others_wait_for_is_named(seed):
    rank, stall, is_waited_for = with_fault(seed, "device", "nccl", True, True)
    assert not is_waited_for or (stall and stall.culprits == [rank]), stall and stall.text


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_the_model_can_get_a_job_ended(backend):
    program = make_program(random.Random(0))._replace(
        groups=[[0, 1]], steps=[[Step("barrier", 0), Step("sync")]] * 2
    )
    last = run(Model(program, backend, True, False, ("exits", 1, 0)), random.Random(0))[-1]
    assert finding_on(last).ending and finding_on(last).culprits == [1]
