"""Every victim, in every phase and over every transport: nothing survives, and nothing else is touched."""

import itertools

import pytest
from support import faults
from support.faults import FAULTS, PHASES, TRANSPORTS

# A phase is the same over every transport, and the two kinds of SSH differ only in how a connection ends.
IN_CI = {
    ("local", "start-up"): ("agent-kill", "launcher-interrupt"),
    ("local", "training"): FAULTS,
    ("local", "teardown"): ("agent-kill", "keeper-kill", "supervisors-kill"),
    ("paramiko", "start-up"): ("launcher-kill", "host-cut"),
    ("paramiko", "training"): ("agent-freeze", "supervisors-kill", "launcher-kill", "host-cut", "host-power"),
    ("paramiko", "teardown"): ("launcher-kill", "host-cut"),
    ("openssh", "training"): ("agent-kill", "launcher-kill"),
}


def cases():
    for transport, phase in itertools.product(TRANSPORTS, PHASES):
        possible = [fault for fault in FAULTS if faults.is_possible(transport, phase, fault)]
        for is_rest in (False, True):
            chosen = [
                fault for fault in possible if (fault not in IN_CI.get((transport, phase), ())) == is_rest
            ]
            marks = [pytest.mark.exhaustive] * is_rest
            if transport != "local":
                marks += [pytest.mark.cluster] + [pytest.mark.repeat] * (phase != "training")
            if chosen:
                yield pytest.param(
                    transport, phase, chosen, marks=marks, id=f"{transport}-{phase}{'-rest' * is_rest}"
                )


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(("transport", "phase", "chosen"), list(cases()))
def test_no_survivor_and_an_untouched_bystander(request, box, gpus, nvml, transport, phase, chosen):
    """One bystander sits through all the faults."""
    cluster = None if transport == "local" else request.getfixturevalue("make_cluster")(2, env=nvml)
    hold = faults.gpu_holder_for(box, cluster, transport)

    def strike(fault):
        print("fault:", fault)
        check_ending(faults.run_fault(box, cluster, transport, phase, fault, hold), transport, phase, fault)

    def start_bystander():
        bystander = faults.start_bystander(box, cluster, transport)
        request.addfinalizer(bystander.destroy)
        return bystander

    bystander = start_bystander()
    for fault in chosen:
        if fault != "host-power":
            strike(fault)
            assert bystander.survivors() == bystander.everyone
    finish = box.write("finish-bystander", "")
    bystander.launch.wait(0)

    if "host-power" in chosen:  # a power cut takes the bystander's half of that host too
        finish.unlink()
        bystander = start_bystander()
        strike("host-power")
        assert len(bystander.survivors()) == len(bystander.everyone) // 2


def check_ending(launch, transport, phase, fault):
    if phase == "teardown":
        assert launch.code == (-9 if fault == "launcher-kill" else 143), str(launch)
    else:
        assert launch.code == FAULTS[fault], str(launch)
    if phase == "training" and launch.code == 69:
        assert launch.report["culprits"] == ([0, 1] if transport == "local" else [1]), str(launch)
        assert ("lost localhost (ranks 0-1)" if transport == "local" else "lost node2 (rank 1)") in launch.err
        assert launch.report["clean"] or fault.startswith("host") or fault == "agent-freeze", str(launch)
        assert launch.report["clean"] != (f"launch cleanup {launch.run_id}" in launch.err)
