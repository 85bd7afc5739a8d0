"""Every victim, in every phase, over every transport: nothing survives, and nothing else is touched."""

import itertools

import pytest
from support import faults
from support.faults import FAULTS, PHASES, TRANSPORTS

CASES = [case for case in itertools.product(TRANSPORTS, PHASES, FAULTS) if faults.is_possible(*case)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transport", "phase", "fault"),
    [case if case[0] == "local" else pytest.param(*case, marks=pytest.mark.cluster) for case in CASES],
)
def test_no_survivor_and_an_untouched_bystander(request, box, gpus, nvml, transport, phase, fault):
    cluster = None if transport == "local" else request.getfixturevalue("make_cluster")(2, env=nvml)
    hold = faults.gpu_holder_for(box, cluster, transport)
    bystander = faults.start_bystander(box, cluster, transport)
    request.addfinalizer(bystander.destroy)

    launch = faults.run_fault(box, cluster, transport, phase, fault, hold)

    if phase == "teardown":
        assert launch.code == (-9 if fault == "launcher-kill" else 143), str(launch)
    else:
        assert launch.code == FAULTS[fault], str(launch)
    if phase == "training" and launch.code == 69:
        assert launch.report["culprits"] == ([0, 1] if transport == "local" else [1]), str(launch)
        assert ("lost localhost (ranks 0-1)" if transport == "local" else "lost node2 (rank 1)") in launch.err
        assert launch.report["clean"] or fault.startswith("host") or fault == "agent-freeze", str(launch)
        assert launch.report["clean"] != (f"launch cleanup {launch.run_id}" in launch.err)
    if fault == "host-power":  # which takes the bystander's half of that host too
        assert len(bystander.survivors()) == len(bystander.everyone) // 2
        return
    assert bystander.survivors() == bystander.everyone
    box.write("finish-bystander", "")
    bystander.launch.wait(0)
