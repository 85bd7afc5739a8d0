"""Whom `launch check --speed` names."""

import pytest

from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.planning.speed import slow_links
from launcher.probe.speedtest import rounds


@pytest.mark.parametrize("count", [3, 4, 6, 40])
def test_a_slow_host_is_told_from_a_slow_link(count):
    plan = make_plan([Host(f"n{n}", slots=1) for n in range(count)], [None] * count, PlanOptions(cpu=True))

    def named(is_slow):
        pairs = [pair for each in rounds(count) for pair in each]
        rates = {pair: (1e8 if is_slow(pair) else 1e9) * (1 + n % 5 / 10) for n, pair in enumerate(pairs)}
        return [problem.hosts for problem in slow_links(plan, rates)]

    assert named(lambda pair: False) == []
    assert named(lambda pair: 2 in pair) == [["n2"]]
    assert named(lambda pair: pair == (1, 2)) == [["n1", "n2"]]
