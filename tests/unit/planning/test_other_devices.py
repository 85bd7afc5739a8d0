"""Planning for devices that are not made by NVIDIA."""

import pytest

from launcher.hosts.dialing import parse_hosts
from launcher.options.record import Options
from launcher.planning.assign import make_plan
from launcher.protocol import Inventory


@pytest.mark.parametrize(
    ("kinds", "independent", "expected"),
    [
        (["an Intel GPU"] * 2, False, [True, True]),
        (["an Intel GPU", ""], False, [False, False]),
        (["an Intel GPU", ""], True, [True, False]),
    ],
)
def test_a_group_gets_another_makers_device_only_if_all_can_use_it(kinds, independent, expected):
    hosts = parse_hosts("\n".join(f"host{n} slots=1" for n in range(len(kinds))), "f")
    inventories = [Inventory([], other_accelerator=kind) for kind in kinds]
    plan = make_plan(hosts, inventories, Options(independent=independent).rules)
    assert [bool(worker.device.other_accelerator) for worker in plan.workers] == expected
    assert not plan.warnings
