"""What NVML says of a card's health, and `--bind numa`, on stand-in GPUs."""

import os
import re
from pathlib import Path

import pytest
from support import WORKERS
from support.gpus import GPU_IS_LOST, NOT_SUPPORTED, gpu, set_gpus, show_hardware

HEAT, IDLE_OR_POWER_CAP = 0x48, 0x5
# At the first attempt it waits, and the last rank fails when told to.
FAILS_WHEN_TOLD = """
import os, time
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
print(f"attempt {attempt} on {os.environ['CUDA_VISIBLE_DEVICES']}.")
while attempt == "0":
    assert not (os.path.exists("fail") and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1)
    time.sleep(0.05)
"""
PRINTS_CPUS = """
import json, os
print(json.dumps({"rank": int(os.environ["RANK"]), "cpus": sorted(os.sched_getaffinity(0))}))
"""


def test_check_warns_of_each_trouble_and_of_nothing_else(box, gpus, bare_python):
    gpus(
        gpu("GPU-unknown"),
        gpu("GPU-sound", ecc=0, remap=0, retired=40, throttle=IDLE_OR_POWER_CAP, width=16),
        gpu("GPU-2", ecc=2),
        gpu("GPU-3", remap=1),
        gpu("GPU-4", remap=2),
        gpu("GPU-5", retired=1, retiring=1),
        gpu("GPU-6", throttle=HEAT, width=4),
        gpu("GPU-7", throttle=0x20),
        gpu("GPU-8", throttle=0x8),
        gpu("GPU-idle-and-warm", throttle=0x21),
    )
    problems = box.run("check", "--python", bare_python, "--json", expect=2).json["problems"]
    assert [each["problem"] for each in problems if each["problem"].startswith("GPU ")] == [
        "GPU 2 has had 2 uncorrected memory errors (ECC)",
        "GPU 3 has faulty memory that is remapped only at its next reset",
        "GPU 4 has faulty memory that could not be remapped",
        "GPU 5 has faulty memory that is remapped only at its next reset",
        "GPU 6 was throttled for heat",
        "GPU 6 has a PCIe link of x4, and not x16",
        "GPU 7 was throttled for heat",
        "GPU 8 was throttled by its hardware",
    ]


def test_a_fault_is_a_warning_then_evidence_and_the_restart_moves_off_its_gpu(box, gpus):
    gpus(gpu("GPU-a"), gpu("GPU-b"), gpu("GPU-c", events=NOT_SUPPORTED))
    script = box.write("x.py", FAILS_WHEN_TOLD)
    launch = box.start(*box.hosts("localhost slots=2"), "--max-restarts", 1, script)
    launch.wait_for("attempt 0", 2)
    gpus(gpu("GPU-a", xid=31), gpu("GPU-b", xid=48), gpu("GPU-c", events=NOT_SUPPORTED))
    launch.wait_for(r"warning: GPU 1 on localhost \(rank 1\) reported Xid 48")
    assert "Xid 48" in box.run("status", launch.run_id).out and launch.code is None
    box.write("fail", "")
    assert "attempt 1 on 0,2." in launch.wait(0).out and "Xid 31" not in launch.err
    assert "Xid 48 (an uncorrectable memory error), which may be" in launch.report["attempts"][0]["summary"]
    assert [(each["gpu_uuid"], each["kind"]) for each in launch.report["hardware"]] == [("GPU-b", "xid-48")]


def test_xids_that_need_no_reset_leave_the_restart_on_its_gpus(box, gpus):
    gpus(*(gpu(f"GPU-{n}") for n in range(6)))
    script = box.write("x.py", FAILS_WHEN_TOLD)
    launch = box.start(*box.hosts("localhost slots=4"), "--max-restarts", 1, script)
    launch.wait_for("attempt 0", 4)
    ignored, unheard_of, restart_the_application = (63, 92), 999, 94
    xids = [*ignored, unheard_of, restart_the_application, 0, 0]
    gpus(*(gpu(f"GPU-{n}", xid=xid) for n, xid in enumerate(xids)))
    launch.wait_for(r"\(rank 3\) reported Xid 94 .*\n +The GPU needs no reset")
    box.write("fail", "")
    assert "attempt 1 on 0,1,2,3." in launch.wait(0).out
    assert re.findall(r"warning: GPU .* Xid (\d+)", launch.err) in (["999", "94"], ["94", "999"])
    summary = launch.report["attempts"][0]["summary"]
    assert "Xid 94 (a contained memory error), which may be" in summary and "Xid 999" not in summary


def test_a_slots_lanes_are_read_from_the_kernel(box, gpus):
    gpus(gpu("GPU-a", width=16), gpu("GPU-b", width=4), gpu("GPU-c", width=4))
    files = {}
    for bus, lanes in ((2, 4), (3, 16)):
        card = Path(f"/sys/devices/slot{bus}/card")
        files |= {f"{card}/vendor": "0x10de", f"{card.parent}/max_link_width": lanes}
        files[f"/sys/bus/pci/devices/0000:0{bus}:00.0"] = card
    show_hardware(box, files)
    (host,) = box.run("gpus", "--json").json["hosts"]
    assert [[each["kind"] for each in card["troubles"]] for card in host["gpus"]] == [[], [], ["pcie"]]


def test_without_another_gpu_the_restart_uses_the_faulty_one_and_says_so(box, gpus):
    gpus(gpu("GPU-a", ecc=0))
    launch = box.start("--max-restarts", 1, box.write("x.py", FAILS_WHEN_TOLD))
    launch.wait_for("attempt 0")
    gpus(gpu("GPU-a", ecc=1))
    launch.wait_for("has had 1 uncorrected memory error")
    box.write("fail", "")
    assert "attempt 1 on 0." in launch.wait(0).out and "uses the faulty GPU on localhost again" in launch.err


def test_a_spare_replaces_a_host_whose_gpu_had_a_fault(box, make_cluster, nvml):
    cluster = make_cluster(2, env=nvml)
    set_gpus(cluster["node1"].folder, gpu("GPU-a"))
    set_gpus(cluster["node2"].folder, gpu("GPU-b"))
    launch = box.start(
        *box.hosts("node1", "node2 spare"), "--max-restarts", 1, box.write("x.py", FAILS_WHEN_TOLD)
    )
    launch.wait_for("attempt 0")
    # The failure follows at once, as it does on a real card, so no poll has seen the fault before it.
    set_gpus(cluster["node1"].folder, gpu("GPU-a", xid=95))
    box.write("fail", "")
    assert [rank["host"] for rank in launch.wait(0).report["ranks"]] == ["node2"]
    assert "Xid 95" in launch.report["attempts"][0]["summary"]


def test_old_errors_and_heat_are_not_blamed_for_another_ranks_failure(box, gpus):
    gpus(gpu("GPU-a", ecc=3), gpu("GPU-b", throttle=HEAT), gpu("GPU-c"))
    launch = box.start(
        *box.hosts("localhost slots=2"), "--max-restarts", 1, box.write("x.py", FAILS_WHEN_TOLD)
    )
    launch.wait_for(r"GPU 1 on localhost \(rank 1\) was throttled for heat")
    box.write("fail", "")
    assert "attempt 1 on 0,1." in launch.wait(0).out
    assert "GPU 0 on" not in (summary := launch.report["attempts"][0]["summary"]) and "heat" not in summary


def test_the_xid_of_a_card_that_has_fallen_off_the_bus(box, gpus):
    gpus(gpu("GPU-a"))
    launch = box.start(box.write("x.py", FAILS_WHEN_TOLD))
    launch.wait_for("attempt 0")
    gpus(gpu("GPU-a", xid=79, handle=GPU_IS_LOST))
    box.write("fail", "")
    assert "Xid 79 (it has fallen off the bus)" in launch.wait(1).report["summary"]


@pytest.fixture
def two_cpus():
    if len(allowed := sorted(os.sched_getaffinity(0))) < 2 or allowed[1] > 30:
        pytest.skip("needs two of the first 31 CPUs")
    return allowed[:2]


@pytest.mark.parametrize("more", [[], ["--preload", "numpy"]])
def test_each_worker_is_pinned_near_its_gpu(box, gpus, two_cpus, more):
    first, second = two_cpus
    gpus(gpu("GPU-a", cpus=1 << second), gpu("GPU-b", cpus=1 << first), gpu("GPU-c"))
    launch = box.run("--bind", "numa", *more, box.write("x.py", PRINTS_CPUS))
    pinned = [each["cpus"] for each in sorted(launch.records(), key=lambda each: each["rank"])]
    assert pinned == [[second], [first], sorted(os.sched_getaffinity(0))]
    assert "leaves localhost:2 unpinned, since NVML does not say" in launch.err


def test_binding_stays_within_what_the_job_was_given(box, gpus, two_cpus):
    first, second = two_cpus
    gpus(gpu("GPU-a", cpus=1 << first | 1 << second), gpu("GPU-b", cpus=1 << second))
    box.prefix = ["taskset", "--cpu-list", str(first)]
    plan = box.run("--bind", "numa", "--dry-run", "--json").json
    assert [worker["cpus"] for worker in plan["workers"]] == [str(first), None]
    assert "none of the CPUs that are near" in plan["warnings"][0]
    assert "CPUs" in box.run("--bind", "numa", "--dry-run").out and "CPUs" not in box.run("--dry-run").out


def test_binding_without_gpus_says_that_it_has_no_effect(box):
    assert "--bind numa has no effect" in box.run("--bind", "numa", "--cpu", WORKERS / "report.py").err
