"""Inside real Slurm allocations, on nodes that let nobody in over SSH."""

import json
import os
import random
import re
import shlex
import signal
import sys

import pytest
from support import EXAMPLES, WORKERS, until
from support.jobs import Family
from support.sandbox import LAUNCH
from support.slurm import start_slurm
from support.terminal import Terminal

from launcher.spec.slurm import gpus_to_ask_for, read_allocation

REPORT = WORKERS / "report.py"


@pytest.fixture
def slurm(box, make_cluster, nvml):
    def start(gpus=0, managed=True):
        cluster = make_cluster(2, sshd=["DenyUsers *"])
        start_slurm(cluster, gpus, managed)
        box.env |= nvml | {"PATH": f"{os.path.dirname(sys.executable)}:{box.env['PATH']}"}
        return cluster

    return start


def salloc(box, options, *args):
    return box.spawn(["salloc", "--quiet", *options.split(), *LAUNCH, *args])


def sbatch(box, *args):
    """Returns the job's id, and a function that reads its output."""
    job = box.spawn(["sbatch", "--parsable", "--output=batch.out", *args]).wait(0).out.strip()
    output = box.work / "batch.out"
    return job, lambda: output.read_text() if output.exists() else ""


def column(launch, name):
    return [record.get(name) for record in sorted(launch.records(), key=lambda record: int(record["RANK"]))]


def test_reading_an_allocation():
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a,lx[08-09,15]", "SLURM_TASKS_PER_NODE": "2(x3),1"}
    assert read_allocation(env | {"SLURM_NTASKS": "7"}).tasks == {"a": 2, "lx08": 2, "lx09": 2, "lx15": 1}
    assert set(read_allocation(env).tasks.values()) == {1}


@pytest.mark.parametrize("asked", ["gres:gpu:4", "cpu=2,gres/gpu:h100=4"])
def test_reading_the_gpus_of_each_node(asked):
    nodes = {"a[1-2]": "gpu:x:1(IDX:0),gpu:1g.5gb:2(IDX:1,3)", "b": "gpu:1(IDX:0)", "c": ""}
    job = "".join(f"   Nodes={name} CPU_IDs=0 Mem=0 GRES={gres}\n" for name, gres in nodes.items())
    assert gpus_to_ask_for(f"{job}  TresPerTask={asked}\n") == {"a1": 3, "a2": 3, "b": 1, "c": 0}
    assert gpus_to_ask_for(f"{job}  TresPerNode={asked}\n") == {}


def test_a_job_without_gpus_gets_one_worker_for_each_task(box, slurm):
    slurm(gpus=2)
    box.env["ANYTHING"] = "travels"
    launch = salloc(box, "-N2 -n3 -c2", "--srun-args", "--job-name=mine", REPORT).wait(0)
    assert column(launch, "host") == ["node1", "node1", "node2"]
    assert column(launch, "SLURM_PROCID") == ["0", "1", "2"] and column(launch, "SLURM_LOCALID") == [
        "0",
        "1",
        "0",
    ]
    assert column(launch, "SLURM_CPUS_ON_NODE") == ["4", "4", "2"]
    for name, value in {
        "SLURM_NTASKS": "3",
        "SLURM_CPUS_PER_TASK": "2",
        "ANYTHING": "travels",
        "CUDA_VISIBLE_DEVICES": "",
    }.items():
        assert column(launch, name) == [value] * 3


def test_each_node_uses_the_gpus_that_it_was_given(box, slurm):
    slurm(gpus=3)
    box.spawn(["srun", "-w", "node2", "--gpus=1", "sh", "-c", "echo held; sleep 600"]).wait_for("held")
    for request, masks in {
        "--gpus-per-node=2": ["0,1", "0,1", "1,2", "1,2"],
        "--gres=gpu:a100:1": ["0", "1"],
        "-n3 --gpus-per-task=1": ["0,1", "0,1", "1"],
        "--ntasks-per-node=2 --gpus-per-task=a100:1": ["0,1", "0,1", "1,2", "1,2"],
        "--gpus=5": ["0,1,2"] * 3 + ["1,2"] * 2,
        "--gpus=a100:2 --ntasks-per-gpu=2": ["0", "0", "1", "1"],
    }.items():
        assert column(salloc(box, f"-N2 {request}", REPORT).wait(0), "CUDA_VISIBLE_DEVICES") == masks, request
    refused = salloc(box, "-N2 --gpus-per-node=2", *box.hosts("node2:0"), REPORT).wait(2)
    assert "outside this Slurm allocation" in refused.err


def test_gpus_that_slurm_does_not_manage_are_used(box, slurm):
    slurm(gpus=2, managed=False)
    assert column(salloc(box, "-N1", REPORT).wait(0), "CUDA_VISIBLE_DEVICES") == ["0,1"] * 2


@pytest.mark.torch
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("train.sbatch", "4 GPU workers on node1 (GPU 0-1), node2 (GPU 0-1)"),
        ("small_tasks.sbatch", "4 GPU workers on node1 (GPU 0)"),
    ],
)
@pytest.mark.repeat
def test_the_sbatch_examples(box, slurm, script, words):
    slurm(gpus=2)
    (box.work / "examples").symlink_to(EXAMPLES)
    _, output = sbatch(box, f"examples/{script}")
    until(lambda: re.search("launch: (error|4 .* finished)", output()), 200, output)
    assert words in output() and "finished in" in output() and "loss" in output()


SAVER = """
import os, signal, time
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(3)
    open("saved" + os.environ["RANK"], "w")
    exit()
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned\\n"))
print("up")
while True:
    time.sleep(1)
"""


@pytest.mark.parametrize("ending", ["scancel", pytest.param("time-limit", marks=pytest.mark.slow)])
def test_signals_reach_the_workers_with_time_to_save(box, slurm, ending):
    slurm()
    box.write("x.py", SAVER)
    job, output = sbatch(box, "-N2", "-t10", "--wrap", "exec launch x.py")
    until(lambda: output().count("] up") == 2, what=output)
    box.spawn(["scancel", "--batch", "--signal=USR1", job]).wait(0)
    until(lambda: output().count("warned") == 2, what=output)
    box.spawn(
        ["scancel", job] if ending == "scancel" else ["scontrol", "update", f"job={job}", "EndTime=now+2"]
    ).wait(0)
    box.assert_nothing_left(120)
    assert sorted(path.name for path in box.work.glob("saved*")) == ["saved0", "saved1"], output()
    assert box.run("report", "--json").json["outcome"] == "stopped", output()
    box.run("cleanup")


def test_binary_output_and_a_flood_pass_through_srun(box, slurm):
    slurm()
    box.write("x.py", "import random, sys; sys.stdout.buffer.write(random.Random(0).randbytes(3_000_000))")
    assert salloc(box, "-N1", "x.py").wait(0).raw == random.Random(0).randbytes(3_000_000)


@pytest.mark.torch
@pytest.mark.repeat
def test_a_stall_is_diagnosed(box, slurm):
    slurm()
    launch = salloc(box, "-N2", "--stall-timeout", "8", EXAMPLES / "faults/stopped.py").wait(124)
    assert re.search(r"missing  rank 1 node2, pid \d+: stopped in <module>", launch.err)


@pytest.mark.parametrize("victim", ["launcher", "agent", "supervisors"])
@pytest.mark.leaves_processes
def test_nothing_is_left(box, slurm, victim):
    cluster = slurm()
    # The allocation outlasts the launcher, so Slurm is not the one that cleans up.
    command = f"{shlex.join(LAUNCH)} {WORKERS}/family.py; echo ended $?; exec sleep 600"
    job = Family(box.spawn(["salloc", "-N2", "sh", "-c", command]), 2, cluster)
    job.await_census()
    launcher = json.loads((job.launch.folder / "run.json").read_text())["launcher_pid"]
    if victim == "agent":
        job.agents[1].kill()
        job.launch.wait_for("ended 69")
    else:
        for process in [*job.keepers.values(), *job.agents.values()] * (victim == "supervisors"):
            process.suspend()
        os.kill(launcher, signal.SIGKILL)
        job.launch.wait_for("ended 137")
    if victim == "supervisors":
        assert len(box.run("cleanup", job.launch.run_id, "--json").json["processes"]) >= 10
    job.await_no_survivor()


def test_from_an_interactive_shell_but_not_once_for_each_task(box, slurm):
    slurm()
    terminal = Terminal()
    shell = terminal.spawn(
        box, ["srun", "-N2", "-n2", "--pty", "bash", "-c", "[ -t 0 ] && launch --no-python hostname; true"]
    )
    terminal.wait_for("2 workers finished")
    assert "[1] node2" in terminal.text()
    shell.wait(0)
    terminal.close()
    refused = box.spawn(["srun", "-N2", "-n2", *LAUNCH, REPORT]).wait(2)
    assert "Leave srun out" in refused.err and refused.out == ""
