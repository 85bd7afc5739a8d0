"""The planning rules, the workers' variables and the choice of network. All pure."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import Refused, Unreachable
from launcher.hosts.dialing import parse_hosts
from launcher.planning import environment, network
from launcher.planning.assign import make_plan, missing_gpus, shortage
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.planning.nccl import nccl_interfaces
from launcher.protocol import Hello, Inventory


def card(index, uuid, used=0, parent=None):
    fields = {"name": "T4", "total": 100, "busy": 0, "holders": [], "troubles": [], "cpus": None}
    return {"index": index, "uuid": uuid, "used": used, "parent": parent, **fields}


def having(count, machine="m", **more):
    return Inventory([card(index, f"GPU-{machine}{index}") for index in range(count)], machine, **more)


def losing(index, count=3, uuid=None, **more):
    healthy = [gpu for gpu in having(count).gpus if gpu["index"] != index]
    return Inventory(healthy, "m", lost=[{"index": index, "uuid": uuid, "error": "GPU is lost"}], **more)


def without_memory(gpu, **more):
    return gpu | {"total": None, "used": None} | more


def plan(text, *inventories, dry_run=False, **rules):
    return make_plan(parse_hosts(text, "f"), inventories, PlanOptions(**rules), dry_run)


def gpus_of(result):
    return [worker.gpu for worker in result.workers]


@pytest.mark.parametrize(
    ("text", "inventory", "rules", "expected"),
    [
        ("localhost", having(3), {}, [0, 1, 2]),
        ("localhost", having(0), {}, [None]),
        ("localhost:0", having(1), {}, [0]),
        ("localhost\nlocalhost", having(0), {}, [None, None]),
        ("localhost\nlocalhost", having(1), {"cpu": True}, [None, None]),
        ("a:0,1,5", having(0), {"cpu": True}, [None] * 3),
        ("a slots=3", having(0), {}, [None] * 3),
        ("a", having(4), {"nproc_per_node": 2}, [0, 1]),
        ("a:3", having(4), {"nproc_per_node": 2}, [3]),
        ("a:1,0", having(2), {"workers_per_gpu": 2}, [1, 1, 0, 0]),
        ("a:7", having(0), {"gpu_check": False}, [7]),
        ("a", having(4, mask="3,1"), {}, [3, 1]),
        ("a", having(4, mask="0,2,-1,1"), {}, [0, 2]),
        ("a", having(4, mask="GPU-m2"), {}, [2]),
        ("a", having(4, mask=""), {}, [None]),
        ("a slots=2", having(4, claims={"GPU-m0": "run"}), {}, [1, 2]),
        ("a slots=1", Inventory([card(0, "GPU-a", used=60), card(1, "GPU-b")]), {}, [1]),
        ("a:GPU-M1", having(2), {}, ["GPU-m1"]),
        ("a", losing(1), {}, [0, 2]),
        ("a:2,0", losing(1), {}, [2, 0]),
        ("a slots=2", losing(0), {}, [1, 2]),
        ("a", losing(1, mask="1,2"), {}, [2]),
        ("a", losing(1, mask="GPU-m1,GPU-m0"), {}, [0]),
        ("a", losing(1, uuid="GPU-m1", mask="GPU-m0,GPU-typo,GPU-m2"), {}, [0]),
        ("a", losing(0, count=1), {"cpu": True}, [None]),
        ("a slots=1", Inventory([without_memory(card(0, "GPU-a")), card(1, "GPU-b")]), {}, [0]),
        ("a slots=1", Inventory([without_memory(card(0, "GPU-a"), holders=[{}]), card(1, "GPU-b")]), {}, [1]),
    ],
)
def test_plans(text, inventory, rules, expected):
    assert gpus_of(plan(text, inventory, **rules)) == expected


@pytest.mark.parametrize(
    ("text", "inventories", "words"),
    [
        ("localhost\nlocalhost", [having(1)], ["line 1 and line 2", "--cpu", "slots=2", "--workers-per-gpu"]),
        ("localhost:0\nlocalhost:0", [having(1)], ["GPU 0 is assigned twice", "f:1:11", "f:2:11"]),
        ("a:0\nb:0", [having(1), having(1)], ["GPU 0 is assigned twice", "same machine", "GPU-m0"]),
        ("a\nb", [having(1), having(1)], ["assigned twice"]),
        ("a:0,GPU-m0", [having(1)], ["assigned twice"]),
        ("localhost:1", [having(1)], ["no GPU 1", "it has GPU 0 (T4)", "slots=1"]),
        ("localhost:22", [having(1)], ["port=22"]),
        ("localhost:0", [having(0)], ["has no GPU", "--cpu"]),
        ("a slots=4", [having(2)], ["2 GPUs", "4 slots"]),
        ("a slots=2", [having(4, mask="1")], ["CUDA_VISIBLE_DEVICES=1"]),
        ("a\nb\nc slots=1", [having(1), having(0), having(0)], ["no GPU was found on b, c"]),
        ("a:GPU-m", [having(2)], ["several"]),
        ("a:1", [having(2, mask="0", in_slurm=True)], ["Slurm allocation"]),
        ("a", [Inventory([], error="the driver fails", remedy="Reboot.")], ["the driver fails", "Reboot."]),
        ("a:0,1", [losing(1)], ["f:1:5", "GPU 1 on a cannot be used", "GPU is lost", "healthy GPUs (0, 2)"]),
        ("a:GPU-m1", [losing(1)], ["GPU 1 does not answer", "reboot"]),
        ("a:GPU-m1", [losing(1, uuid="GPU-m1")], ["GPU 1 does not answer"]),
        ("a:GPU-x", [losing(1, uuid="GPU-m1")], ["has no GPU GPU-x", "1 (lost)"]),
        ("a slots=3", [losing(1)], ["too few GPUs for 3 slots", "GPU 1 does not answer", "Ask for 2"]),
        ("a", [losing(0, count=1)], ["no GPU left", "--cpu"]),
        ("a:0", [losing(0, count=1)], ["GPU 0 does not answer", "Remove the host"]),
        ("a", [losing(1, mask="1")], ["no GPU left"]),
    ],
)
def test_refusals(text, inventories, words):
    with pytest.raises(Refused) as caught:
        plan(text, *inventories)
    assert [word for word in words if word not in str(caught.value)] == []


def test_warnings():
    assert "in MPI files it is a count" in plan("a:2\nb:4", having(8, "a"), having(8, "b")).warnings[0]
    assert not plan("a:0\nb:0", having(8, "a"), having(8, "b")).warnings
    assert "NCCL refuses" in plan("a", having(1), workers_per_gpu=2).warnings[0]
    assert "outside its CUDA_VISIBLE_DEVICES" in plan("a:1", having(2, mask="0")).warnings[0]
    assert "would be refused" in plan("localhost:0", having(0), dry_run=True).warnings[0]


def test_a_lost_card_is_mentioned_only_where_it_could_have_been_chosen():
    (warning,) = plan("a", losing(1)).warnings
    assert "GPU 1 does not answer" in warning and "leaves 2 healthy GPUs" in warning
    assert not plan("a:0,2", losing(1)).warnings and not plan("a", losing(1, mask="0,2")).warnings


def test_a_restart_keeps_the_jobs_size_when_a_card_is_lost():
    def obstacle(text, inventory):
        before = plan(text, having(3))
        missing = missing_gpus(before.workers, inventory)
        return missing, bool(missing and shortage(before.hosts[0], before.workers, inventory, PlanOptions()))

    assert obstacle("a", having(3)) == obstacle("a:0,2", losing(1)) == ([], False)
    assert obstacle("a", Inventory([], error="NVML gave no answer")) == ([], False)
    assert obstacle("a slots=2", losing(1)) == (["1"], False)
    assert obstacle("a", losing(1)) == obstacle("a:1", losing(1)) == (["1"], True)
    assert obstacle("a", having(2)) == (["2"], True)
    assert obstacle("a slots=1", having(0)) == (["0"], True)


def test_two_names_for_one_machine_may_split_its_slots():
    assert gpus_of(plan("a slots=1\nb slots=1", having(2), having(2))) == [0, 1]


def test_sharing_counts_against_the_limit():
    with pytest.raises(Refused, match="65,536"):
        plan("a", having(8), workers_per_gpu=60_000)


@given(
    st.lists(
        st.tuples(
            st.sampled_from("abcA"),
            st.sampled_from(["", ":0", ":1", ":0-2", ":GPU-x0", " slots=1", " slots=2"]),
        )
    ),
    st.lists(st.sampled_from("xy"), min_size=3, max_size=3),
)
def test_no_plan_holds_a_gpu_twice(lines, machines):
    try:
        hosts = parse_hosts("\n".join(name + rest for name, rest in lines), "f")
        result = make_plan(hosts, [having(3, machine) for machine in machines[: len(hosts)]], PlanOptions())
    except Refused:
        return
    assert len({worker.device.uuid for worker in result.workers}) == result.world_size
    assert [worker.rank for worker in result.workers] == list(range(result.world_size))


def variables(result):
    positions = environment.group_variables(result)
    return [positions[w.rank] | environment.own_variables(result, w) for w in result.workers]


def column(rows, name):
    return [row.get(name) for row in rows]


def test_variables_on_uneven_hosts():
    rows = variables(plan("a:1\nb:2,0", having(3, "a"), having(3, "b")))
    assert column(rows, "CUDA_VISIBLE_DEVICES") == ["1", "2,0", "2,0"]
    assert column(rows, "LOCAL_RANK") == ["0", "0", "1"]
    assert column(rows, "GROUP_RANK") == column(rows, "CROSS_RANK") == ["0", "1", "1"]
    assert column(rows, "HOROVOD_CROSS_RANK") == ["0", "1", "0"]
    assert column(rows, "HOROVOD_CROSS_SIZE") == ["2", "2", "1"]


def test_a_worker_on_a_shared_gpu_is_a_node_of_its_own():
    rows = variables(plan("a", having(2), workers_per_gpu=2))
    assert column(rows, "CUDA_VISIBLE_DEVICES") == ["0", "0", "1", "1"]
    assert column(rows, "LOCAL_RANK") == ["0"] * 4 and column(rows, "LOCAL_WORLD_SIZE") == ["1"] * 4
    assert column(rows, "LAUNCH_LOCAL_RANK") == column(rows, "HOROVOD_CROSS_RANK") == ["0", "1", "2", "3"]
    assert len(set(column(rows, "HOROVOD_HOSTNAME"))) == 4


def test_unchecked_slots_leave_the_masks_alone():
    assert column(variables(plan("a slots=2", None, gpu_check=False)), "CUDA_VISIBLE_DEVICES") == [None, None]


@pytest.mark.parametrize(
    ("inventory", "mask"),
    [
        (having(3), "1,0"),
        (losing(2), "GPU-m1,GPU-m0"),
        (having(3, mps=True), "GPU-m1,GPU-m0"),
    ],
)
def test_gpus_are_masked_by_uuid_where_cuda_may_number_them_differently(inventory, mask):
    rows = variables(plan("a:1,0", inventory))
    assert column(rows, "CUDA_VISIBLE_DEVICES") == [mask] * 2 and column(rows, "LAUNCH_GPU") == ["1", "0"]


def test_a_replaced_device_order_gives_one_warning():
    two = plan("a\nb", having(1, "a"), having(1, "b"))
    (warning,) = environment.device_order_warnings(two, ["FASTEST_FIRST"] * 2)
    assert "FASTEST_FIRST is replaced by PCI_BUS_ID on a, b" in warning and "nvidia-smi" in warning
    assert not environment.device_order_warnings(two, ["", "PCI_BUS_ID"])
    for untouched in (plan("a", having(0)), plan("a slots=1", None, gpu_check=False)):
        assert not environment.device_order_warnings(untouched, ["FASTEST_FIRST"])


def test_tuning_variables_travel_and_this_machines_devices_do_not():
    travelling = ["CUDA_DEVICE_MAX_CONNECTIONS", "NVTE_FUSED_ATTN", "NVSHMEM_DEBUG", "CUDA_MODULE_LOADING"]
    travelling += [
        "FSDP_VERSION",
        "PARALLELISM_CONFIG_TP_SIZE",
        "MEGATRON_LM_TP_DEGREE",
        "LT_PRECISION",
        "USE_LIBUV",
    ]
    staying = ["CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_MPS_PIPE_DIRECTORY", "NVIDIA_VISIBLE_DEVICES"]
    assert list(environment.forwarded(dict.fromkeys(travelling + staying, "1"))) == travelling


def interface(name, address, speed=1000, physical=True):
    fields = {"prefix": 24, "first": True, "infiniband": name.startswith("ib")}
    return {"name": name, "address": address, "speed": speed, "physical": physical, **fields}


def hello(n, interfaces, ifname=None, family=""):
    greeting = Hello("", f"m{n}", "", "", [], interfaces, None, 1, ifname is not None, "", [])
    return greeting._replace(nccl_ifname=ifname or "", nccl_family=family)


def examine(per_host, dead=(), ifname=None, asked=None):
    """The routes of two hosts, and the warnings about NCCL, if addresses that begin with `dead` fail."""
    hosts, hellos = [Host(f"h{n}") for n in (1, 2)], [hello(n, per_host(n), ifname) for n in (1, 2)]
    options = network.candidates(hosts, hellos, asked)
    reached = {
        (1 - to, to): {
            a: "no answer" * a.startswith(dead) for a in network.addresses_to_test(options[to], hellos[to])
        }
        for to in (0, 1)
    }
    found = network.choose_routes(hosts, hellos, options, reached)
    return found, network.nccl_warnings(hosts, hellos, found, reached)


def routes(*args, **kwargs):
    return [(r.interface, r.defaults().get("NCCL_SOCKET_IFNAME")) for r in examine(*args, **kwargs)[0]]


def three_networks(n):
    return [
        interface("docker0", "172.17.0.1", 10_000, physical=False),
        interface("eth0", f"10.0.0.{n}"),
        interface("eth1", f"10.0.1.{n}", 25_000),
        interface("ib0", f"10.0.2.{n}", 0),
    ]


def test_infiniband_then_the_fastest_link():
    assert routes(three_networks) == [("ib0", None)] * 2
    assert routes(three_networks, dead=("10.0.2",)) == [("eth1", "=eth1")] * 2
    assert routes(three_networks, dead=("10.0.2",), ifname="ib") == [("eth1", None)] * 2
    with pytest.raises(Unreachable, match="h1 cannot reach h2"):
        routes(three_networks, dead=("10.",))


@pytest.mark.parametrize(
    ("names", "ifname", "expected"),
    [
        ("lo docker0 virbr0 eth0 br-1", None, "eth0 br-1"),
        ("lo eth0 ib0 ib1", None, "ib0 ib1"),
        ("lo virbr0 docker0", None, "docker0"),
        ("lo virbr0", None, "lo"),
        ("lo eth1 eth10 ib0", "eth1", "eth1 eth10"),
        ("lo eth1 eth10 ib0", "=ib0,eth1", "eth1 ib0"),
        ("lo eth1 eth10 ib0", "^eth1,lo", "ib0"),
        ("lo eth1 eth10 ib0", "^=eth1", "lo eth10 ib0"),
        ("lo eth1 ib0", "=eth", ""),
        ("lo eth1 ib0", "e", "ib0"),
        ("lo eth1 ib0", "", "ib0"),
        ("eth0 eth0", None, "eth0"),
        (" ".join(f"e{n}" for n in range(20)), None, " ".join(f"e{n}" for n in range(16))),
    ],
)
def test_the_interfaces_that_nccl_would_use(names, ifname, expected):
    interfaces = [interface(name, f"10.0.{n}.1") for n, name in enumerate(names.split())]
    assert [each["name"] for each in nccl_interfaces(hello(1, interfaces, ifname))] == expected.split()


def test_nccls_address_family_is_honoured():
    both = [interface("eth0", "10.0.0.1"), interface("eth0", "fd00::1"), interface("eth1", "fe80::1%3")]
    for family, addresses in [("AF_INET", ["10.0.0.1"]), ("AF_INET6", ["fd00::1", "fe80::1%3"])]:
        assert [each["address"] for each in nccl_interfaces(hello(1, both, family=family))] == addresses


def three_ethernets(n):
    others = [interface("lo", "127.0.0.1"), interface("virbr0", "192.168.122.1")]
    return others + [interface(f"eth{i}", f"10.0.{i}.{n}", 1000 - i) for i in range(3)]


def test_nccl_keeps_all_of_its_interfaces_that_work():
    assert routes(three_ethernets, dead=("192.",)) == [("eth0", None)] * 2
    assert routes(three_ethernets, dead=("10.0.2",)) == [("eth0", "=eth0,eth1")] * 2
    assert routes(three_ethernets, dead=("10.0.2",), asked="eth1") == [("eth1", "=eth1")] * 2


def test_the_users_choice_for_nccl_is_tested_but_kept():
    def warning(ifname):
        found, warnings = examine(three_ethernets, dead=("10.0.2", "192."), ifname=ifname)
        assert not any(route.nccl_pin for route in found)
        return "".join(warnings)

    assert warning("=eth0,eth1") == warning("^lo,virbr,eth2") == warning("eth1") == ""
    assert "on h2, NCCL_SOCKET_IFNAME=eth selects eth2 (10.0.2.2: no answer)" in warning("eth")
    assert "lo (127.0.0.1: it is loopback)" in warning("^virbr,eth2")
    assert "selects no interface" in warning("=eth") and "=eth0 works" in warning("=eth")


def test_probing_covers_all_pairs_of_a_few_hosts_and_grows_linearly():
    def reached(hosts):
        return sum(len(network.hosts_to_test(source, hosts)) for source in range(hosts))

    assert reached(8) == 8 * 7
    assert reached(512) <= 9 * 512
