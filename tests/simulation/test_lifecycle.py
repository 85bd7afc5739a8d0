"""The lifecycle's promises hold under faults, in the model of simulation/lifecycle."""

import pytest
from support.marks import repeat

from launcher import protocol as p
from launcher.agent.network.mesh import Mesh
from launcher.hosts.presence import Presence
from launcher.protocol.channel import Channel
from launcher.supervisor.recovery import Recovery
from simulation.lifecycle.random_runs import simulate


@pytest.mark.parametrize("first", [0, repeat(100), repeat(200)])
def test_the_promises_hold_under_seeded_faults(first):
    worlds = [simulate(seed) for seed in range(first, first + 100)]
    assert {"succeeded", "host-lost", "launcher-lost"} <= {world.outcome for world in worlds}


async def tear_down_nothing(presence, link, grace):
    presence._note(link, p.TornDown([], [], []))


@pytest.mark.parametrize(
    ("owner", "name", "fault", "promise"),
    [
        (Mesh, "finish", lambda mesh: None, "no healthy job is ended"),
        (
            Presence,
            "tear_down_from_outside",
            tear_down_nothing,
            "(no rank runs twice|no attempt runs beside|clean is true)",
        ),
        repeat(Recovery, "may_try_again", lambda _: False, "the restart budget is used"),
        repeat(Channel, "take_over", lambda *_: None, "every run ends"),
    ],
)
def test_the_simulation_notices_a_broken_rule(monkeypatch, owner, name, fault, promise):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=f"broken promise: {promise}"):
        for seed in range(600):
            simulate(seed)
