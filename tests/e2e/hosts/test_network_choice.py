"""Finding a network that works, on hosts that are awkward in the usual ways."""

import socket
import sys

import pytest
from support import WORKERS

REPORT = WORKERS / "report.py"


def chosen(launch, name):
    return [record.get(name) for record in sorted(launch.records(), key=lambda record: record["RANK"])]


def add_dead_end(machine, name, address):
    machine.sh(f"ip link add {name} up type veth peer name {name}p; ip link set {name}p up")
    machine.sh(f"ip address add {address}/24 dev {name}")


@pytest.mark.torch
@pytest.mark.repeat
def test_training_on_awkward_hosts(box, cluster):
    """Own names at 127.0.1.1, repeated bridge addresses, differing interfaces, no way back to the launcher."""
    for machine in cluster.nodes:
        add_dead_end(machine, "docker0", "172.17.0.1")
    cluster["node2"].sh("ip link set eth0 down; ip link set eth0 name enp3s0 up")
    cluster.firewall("head", "iifname eth0 tcp flags & (syn | ack) == syn drop")
    launch = box.run(*box.hosts("node1", "node2"), "--cpu", WORKERS / "allreduce.py")
    assert [record["sum"] for record in launch.records()] == [3, 3]
    assert "network: node1 eth0 (10.77.0.1), node2 enp3s0 (10.77.0.2)\n" in launch.err


def test_infiniband_is_preferred_unless_the_user_chooses(box, cluster):
    cluster.add_network("fast", {"node1": ("ib0", "10.88.0.1"), "node2": ("ib1", "10.88.0.2")})
    hosts = [*box.hosts("node1", "node2"), "--cpu"]
    launch = box.run(*hosts, REPORT)
    assert chosen(launch, "GLOO_SOCKET_IFNAME") == chosen(launch, "HOROVOD_GLOO_IFACE") == ["ib0", "ib1"]
    assert chosen(launch, "MASTER_ADDR") == ["10.88.0.1"] * 2
    assert chosen(launch, "NCCL_SOCKET_IFNAME") == [None, None]
    assert chosen(box.run(*hosts, REPORT, env={"GLOO_SOCKET_IFNAME": "x"}), "GLOO_SOCKET_IFNAME") == [
        "x",
        "x",
    ]
    launch = box.run(*hosts, "--interface", "eth0", "--master-addr", "node1", REPORT)
    assert (
        chosen(launch, "GLOO_SOCKET_IFNAME") == ["eth0"] * 2
        and chosen(launch, "MASTER_ADDR") == ["node1"] * 2
    )
    launch = box.run(*box.hosts("node1 address=10.77.0.1", "node2 interface=eth0"), "--cpu", REPORT)
    assert chosen(launch, "GLOO_SOCKET_IFNAME") == ["eth0"] * 2


def test_nccl_is_pinned_only_where_its_own_choice_fails(box, cluster):
    add_dead_end(cluster["node2"], "ib0", "10.99.0.2")
    hosts = [*box.hosts("node1", "node2"), "--cpu", REPORT]
    assert chosen(box.run(*hosts), "NCCL_SOCKET_IFNAME") == [None, "=eth0"]
    assert chosen(box.run(*hosts, env={"NCCL_SOCKET_IFNAME": "^x"}), "NCCL_SOCKET_IFNAME") == ["^x", "^x"]
    (box.home / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=eth\n")
    assert chosen(box.run(*hosts), "NCCL_SOCKET_IFNAME") == [None, None]


def test_every_interface_that_nccl_would_use_is_tested(box, cluster):
    cluster.add_network("second", {"node1": ("eth1", "10.88.0.1"), "node2": ("eth1", "10.88.0.2")})
    add_dead_end(cluster["node1"], "virbr0", "10.98.0.1")
    add_dead_end(cluster["node2"], "eth2", "10.99.0.2")
    hosts = [*box.hosts("node1:0", "node2:0"), "--no-gpu-check", REPORT]
    launch = box.run(*hosts, env={"CUDA_DEVICE_MAX_CONNECTIONS": "1", "NVTE_FUSED_ATTN": "0"})
    assert chosen(launch, "NCCL_SOCKET_IFNAME") == [None, "=eth0,eth1"] and "warning" not in launch.err
    assert chosen(launch, "CUDA_DEVICE_MAX_CONNECTIONS") + chosen(launch, "NVTE_FUSED_ATTN") == list("1100")

    (box.home / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=^lo,virbr\n")
    launch = box.run(*hosts)
    assert "on node2, NCCL_SOCKET_IFNAME=^lo,virbr selects eth2 (10.99.0.2: " in launch.err
    assert "on node1, NCCL" not in launch.err and chosen(launch, "NCCL_SOCKET_IFNAME") == [None, None]
    assert "warning" not in box.run(*hosts, env={"NCCL_SOCKET_IFNAME": "=eth0,eth1"}).err


@pytest.mark.skipif(not socket.has_ipv6, reason="needs IPv6")
def test_nccl_is_kept_off_a_containers_link_local_interface(box, cluster):
    cluster["node2"].sh("ip link add veth1 up type veth peer name docker1; ip link set docker1 up")
    cluster["node2"].sh("ip address add fe80::77/64 dev veth1 nodad")
    launch = box.run(*box.hosts("node1", "node2"), "--cpu", REPORT)
    assert chosen(launch, "NCCL_SOCKET_IFNAME") == [None, "=eth0"]


def test_a_blocked_pair_is_named(box, make_cluster):
    make_cluster(3).firewall("node3", "ip saddr 10.77.0.2 meta l4proto tcp reject with tcp reset")
    launch = box.run(*box.hosts("node[1-3]"), "--cpu", REPORT, expect=69)
    assert "node2 cannot reach node3: 10.77.0.3 (connection refused)" in launch.err
    assert "node1 cannot" not in launch.err and "reach node1" not in launch.err and launch.out == ""


CALL = """
import sys, urllib.request
try:
    urllib.request.urlopen(sys.argv[1] + "/scope/key", timeout=20)
except OSError as error:
    print(getattr(error, "code", "turned away"))
"""


def test_horovods_rendezvous_serves_only_the_jobs_hosts(box, make_cluster):
    cluster = make_cluster(3)
    show = "echo http://$HOROVOD_GLOO_RENDEZVOUS_ADDR:$HOROVOD_GLOO_RENDEZVOUS_PORT; exec sleep 600"
    box.write("call.py", CALL)

    def answer(host, url):
        return cluster[host].sh(f"{sys.executable} {box.work}/call.py {url}").strip()

    url = box.start(*box.hosts("node1", "node2"), "--cpu", "--no-python", "sh", "-c", show).wait_for(
        r"http\S+"
    )[0]
    assert [answer(host, url) for host in ("node2", "node3", "head")] == ["404", "turned away", "turned away"]
    url = box.start(*box.hosts("node1"), "--cpu", "--no-python", "sh", "-c", show).wait_for(r"http\S+")[0]
    assert answer("node1", url) == "404"
    assert answer("node1", url.replace("127.0.0.1", "10.77.0.1")) == "turned away"


@pytest.mark.skipif(not socket.has_ipv6, reason="needs IPv6")
def test_an_ipv6_host(box, cluster):
    cluster.add_network("six", {name: ("eth6", f"fd77::{n}") for n, name in enumerate(cluster.machines, 1)})
    cluster.known_hosts.write_text(f"fd77::* {cluster.host_key}\n")
    launch = box.run(*box.hosts("[fd77::2]", "[fd77::3]"), "--cpu", "--interface", "eth6", REPORT)
    assert chosen(launch, "MASTER_ADDR") == ["fd77::2"] * 2
