"""On each torch and backend, `launch watch torchrun` gets the diagnosis of a launch."""

import signal

import pytest
from support import FAULTS, WORKERS, culprit_line

pytestmark = pytest.mark.torch
exhaustive = pytest.mark.exhaustive


def watched(build, ranks, script):
    """A bare torchrun, which takes its number of ranks from us."""
    options = build.options(ranks, preload=None)
    return [
        "watch",
        "--stall-warning",
        "3",
        *options,
        build.python,
        "-m",
        "torch.distributed.run",
        "--standalone",
        script,
    ]


@pytest.mark.parametrize(
    "script",
    [
        pytest.param("spins.py", marks=pytest.mark.core),
        pytest.param("never_joins.py", marks=exhaustive),
        pytest.param("late_for_the_first.py", marks=exhaustive),
        pytest.param("stuck_device.py", marks=[exhaustive, pytest.mark.simulated]),
    ],
)
def test_a_stall_is_put_down_to_its_rank_and_line(box, build, script):
    watch, *rest = watched(build, 2, FAULTS / script)
    timing = ["--gpu-timing"] if script == "stuck_device.py" else []
    launch = box.start(watch, *timing, *rest)
    line = "" if script == "stuck_device.py" else culprit_line(FAULTS / script)[1:-1]
    launch.wait_for(rf"(missing|behind) +rank 1 .*{line}")
    launch.signal(signal.SIGINT)
    report = launch.wait(130).report
    assert report["culprits"] == [1]
    assert [each["gpu"] for each in report["ranks"]] == ([0, 1] if build.uses_nccl else [None, None])


@pytest.mark.parametrize(
    ("script", "causes"),
    [
        ("raises_behind_finally.py", ["exception"]),
        pytest.param("raises.py", ["exception"], marks=exhaustive),
        pytest.param("exits_early.py", ["deadlock", "rank-left"], marks=exhaustive),
        pytest.param("different_collectives.py", ["deadlock"], marks=exhaustive),
        pytest.param("times_out.py", ["backend-timeout"], marks=exhaustive),
    ],
)
def test_a_failure_is_put_down_to_its_rank_and_line(box, build, script, causes):
    ranks = 3 if script == "different_collectives.py" else 2
    launch = box.start(*watched(build, ranks, FAULTS / script)).wait()
    report = launch.report
    assert report["cause"] in causes and report["culprits"] == [ranks - 1], str(launch)
    assert culprit_line(FAULTS / script) in report["summary"]


@exhaustive
def test_a_healthy_job_gets_no_finding(box, build):
    command = [
        each
        for each in watched(build, 2, WORKERS / "training" / "fsdp2.py")
        if each not in ("--stall-warning", "3")
    ]
    launch = box.run(*command)
    assert "launch: warning" not in launch.err and [each["steps"] for each in launch.report["ranks"]] == [
        20,
        20,
    ]
