"""Sequences of faults that once broke a promise, each written as a schedule.

A schedule names its hosts, options and faults, so it means the same after a change to the model or to the launcher.
Only small delays, as of the network, are left to chance, and each schedule runs with several sets of those.
"""

import random

import pytest

from launcher.planning.hosts import Host
from launcher.supervisor.phases import RunPhase
from simulation.lifecycle import faults
from simulation.lifecycle.world import World, options_for


@pytest.fixture(params=range(5))
def make_world(request):
    def make(hosts, **options):
        listed = [Host(f"h{number}", slots=1) for number in range(hosts)]
        return World(listed, options_for(**options), random.Random(request.param), worker_seconds=[8])

    return make


def test_a_launcher_that_is_killed_while_it_dismisses_the_agents_has_left_its_verdict(make_world):
    world = make_world(hosts=2, survive=True)
    world.in_phase(RunPhase.OVER, faults.launcher_killed, delay=0.001)

    world.run()

    first = world.launchers[0]
    assert first.task.cancelled(), "the launcher had ended before the kill"
    assert first.report["outcome"] == "succeeded"
    assert world.outcome == "succeeded"


def test_a_returned_host_that_min_workers_needs_is_tried_again(make_world):
    world = make_world(hosts=3, max_restarts=1, min_workers=2)
    world.at(1, faults.switch_off("h1"))
    world.at(3, faults.switch_off("h2"))
    # The launcher has given up h1 by now. It gives up h2 only because h1 is back, and then h1 fails to start.
    world.at(18, faults.switch_on("h1", setup_fails_for=12))

    world.run()

    assert world.machines["h1"].failed_setups > 0
    assert world.outcome == "succeeded"
    assert {worker.host.machine.name for worker in world.workers if worker.attempt == 1} == {"h0", "h1"}
