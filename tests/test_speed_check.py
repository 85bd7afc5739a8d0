"""`launch check --speed`: whom it names."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import need_programs

from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.planning.speed import slow_links
from launcher.probe.speedtest import MOST_ROUNDS, rounds


@given(st.integers(1, MOST_ROUNDS + 1))
def test_every_pair_meets_once_and_no_host_twice_in_a_round(hosts):
    found = rounds(hosts)
    assert sorted(pair for each in found for pair in each) == list(itertools.combinations(range(hosts), 2))
    assert len(found) <= hosts and all(len({*itertools.chain(*each)}) == 2 * len(each) for each in found)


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


def shape(machine, slow_peer=None):
    """200 Mbit/s, which unlike an unshaped link does not vary with the machine's load, and a tenth to one peer."""
    commands = ["qdisc add dev eth0 root handle 1: htb default 1"]
    for number, rate in ((1, 200), (2, 20)):
        commands.append(f"class add dev eth0 parent 1: classid 1:{number} htb rate {rate}mbit quantum 60000")
    if slow_peer:
        commands.append(
            f"filter add dev eth0 parent 1: protocol ip u32 match ip dst {slow_peer.address} flowid 1:2"
        )
    machine.sh("tc -batch -", input="\n".join(commands) + "\n")


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.repeat
def test_a_shaped_link_among_six_hosts(box, make_cluster):
    need_programs("tc")
    cluster = make_cluster(6)
    for machine in cluster.nodes:
        shape(machine, cluster["node5"] if machine.name == "node2" else None)
    found = box.start("check", "--speed", *box.hosts("node[1-6]"), "--cpu", "--json").wait(0, 230).json
    assert [
        each["hosts"]
        for each in found["problems"]
        if "/s" in each["problem"] and "FLOP" not in each["problem"]
    ] == [["node2", "node5"]]
    assert (len(found["speed"]["links"]), len(found["speed"]["devices"])) == (15, 6)
