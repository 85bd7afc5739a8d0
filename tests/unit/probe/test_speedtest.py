"""The order in which `launch check --speed` pairs the hosts."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from launcher.probe.speedtest import MOST_ROUNDS, rounds


@given(st.integers(1, MOST_ROUNDS + 1))
def test_every_pair_meets_once_and_no_host_twice_in_a_round(hosts):
    found = rounds(hosts)
    assert sorted(pair for each in found for pair in each) == list(itertools.combinations(range(hosts), 2))
    assert len(found) <= hosts and all(len({*itertools.chain(*each)}) == 2 * len(each) for each in found)
