"""The planning rules, the workers' variables and the choice of network. All pure."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.common.protocol import Hello, Inventory
from launcher.errors import Refused, Unreachable
from launcher.job.hosts import parse_hosts
from launcher.planning import environment, network
from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import Rules


def card(index, uuid, used=0, parent=None):
    fields = {"name": "T4", "total": 100, "busy": 0, "holders": []}
    return {"index": index, "uuid": uuid, "used": used, "parent": parent, **fields}


def having(count, machine="m", **more):
    return Inventory([card(index, f"GPU-{machine}{index}") for index in range(count)], machine, **more)


def plan(text, *inventories, dry_run=False, **rules):
    return make_plan(parse_hosts(text, "f"), inventories, Rules(**rules), dry_run)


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
        result = make_plan(hosts, [having(3, machine) for machine in machines[: len(hosts)]], Rules())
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


def interface(name, address, speed=1000, physical=True):
    fields = {"prefix": 24, "first": True, "infiniband": name.startswith("ib")}
    return {"name": name, "address": address, "speed": speed, "physical": physical, **fields}


def routes(per_host, dead=(), nccl_configured=False):
    hosts = [Host(f"h{n}") for n in (1, 2)]
    hellos = [Hello("", f"m{n}", "", "", [], per_host(n), None, 1, nccl_configured, "", []) for n in (1, 2)]
    options = network.candidates(hosts, hellos, None)
    probes = {
        (1 - to, to): {
            a: "no answer" * a.startswith(dead) for a in network.addresses_to_probe(options[to], hellos[to])
        }
        for to in (0, 1)
    }
    return [
        (route.interface, route.pin_nccl) for route in network.choose_routes(hosts, hellos, options, probes)
    ]


def three_networks(n):
    return [
        interface("docker0", "172.17.0.1", 10_000, physical=False),
        interface("eth0", f"10.0.0.{n}"),
        interface("eth1", f"10.0.1.{n}", 25_000),
        interface("ib0", f"10.0.2.{n}", 0),
    ]


def test_infiniband_then_the_fastest_link():
    assert routes(three_networks) == [("ib0", False)] * 2
    assert routes(three_networks, dead=("10.0.2",)) == [("eth1", True)] * 2
    assert routes(three_networks, dead=("10.0.2",), nccl_configured=True) == [("eth1", False)] * 2
    with pytest.raises(Unreachable, match="h1 cannot reach h2"):
        routes(three_networks, dead=("10.",))


def test_probing_covers_all_pairs_of_a_few_hosts_and_grows_linearly():
    def probes(hosts):
        return sum(len(network.probe_targets(source, hosts)) for source in range(hosts))

    assert probes(8) == 8 * 7
    assert probes(512) <= 9 * 512
