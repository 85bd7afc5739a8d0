"""Hosts that are given on the command line."""

from launcher.hosts.dialing import load_hosts
from launcher.spec.inline import InlineHosts


def test_inline_hosts_are_resource_lines():
    hosts = load_hosts(InlineHosts("a:0, 1 me@b slots=2 setup='module load x' c[1-2] spare 10.0.0.1"))
    assert [(each.label, len(each.gpus), each.slots, each.spare) for each in hosts] == [
        ("a", 2, None, False),
        ("me@b", 0, 2, False),
        ("c1", 0, None, True),
        ("c2", 0, None, True),
        ("10.0.0.1", 0, None, False),
    ]
    assert hosts[1].settings == {"setup": "module load x"}
