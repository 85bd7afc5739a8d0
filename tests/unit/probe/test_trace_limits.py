"""When a trace is given up, and when CUPTI is detached after one."""

import os

import pytest

from launcher.probe.pytorch import trace
from launcher.probe.pytorch.trace_limits import NO_STEP, OTHER_WORK, TraceLimits

MIB = 1 << 20


def after_steps(*lengths):
    """Limits of 2,000 MiB for a job of 900 MiB, whose recorded step begins at time 0 with 500 MiB."""
    limits = TraceLimits(2000 * MIB)
    for seconds in lengths:
        limits.begin_step((0, 0, 0))
        limits.end_usual_step(seconds, seconds)
    limits.note_memory(900 * MIB)
    limits.begin_step((0, 0, 500 * MIB))
    return limits


def test_steps_that_are_long_or_large_or_slowed_by_the_trace_are_no_objection():
    assert after_steps(600, 600).objection((1300, 1300, 1000 * MIB), is_recording=True) == ""
    assert after_steps(0.001).objection((30, 30, 501 * MIB), is_recording=True) == ""


def test_other_work_is_told_from_a_step_even_if_some_came_just_before():
    assert after_steps(1, 50).objection((5, 5, 520 * MIB), is_recording=True) == OTHER_WORK


def test_time_and_memory_are_bounded():
    assert after_steps(1).objection((65, 0, 500 * MIB), is_recording=False) == NO_STEP
    assert "over 2,000 MiB" in after_steps(1).objection((1, 1, 1101 * MIB), is_recording=True)


@pytest.mark.parametrize(
    ("cuda", "uses_graphs", "chosen", "has_kernels", "is_set"),
    [
        ("12.4", False, None, True, True),
        ("12.4", True, None, False, False),
        ("12.10", True, None, True, True),
        ("12.4", True, "0", True, False),
        (None, True, None, True, False),
    ],
)
def test_cupti_is_attached_only_where_it_can_be_detached(
    monkeypatch, cuda, uses_graphs, chosen, has_kernels, is_set
):
    variables = {}
    monkeypatch.setattr(os, "putenv", variables.__setitem__)
    monkeypatch.setattr(os, "environ", {"TEARDOWN_CUPTI": chosen} if chosen else {})
    assert trace._arrange_to_detach_cupti(cuda, uses_graphs) == has_kernels
    assert (variables.get("TEARDOWN_CUPTI") == "1") == is_set
