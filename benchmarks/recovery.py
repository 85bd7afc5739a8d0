"""What failures cost: time lost beside torchrun and ft_launcher, restarts with heavy imports, and large checkpoints."""

import contextlib
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import time

import psutil
from harness import BIN, HERE, compare, met, run_cases, world
from support import until
from support.weights import assert_same_weights

KINDS = tuple(os.environ.get("FAULTS", "crash,kill,hang").split(","))
STEPS_BETWEEN_FAULTS = 250
FT_LAUNCHER = ["nvidia-resiliency-ext==0.4.1", "defusedxml", "nvidia-ml-py"]


def draw_schedule(seed):
    """Two faults of each kind in a random order, each at a random place between two checkpoints."""
    rng = random.Random(seed)
    kinds = rng.sample(KINDS * 2, 2 * len(KINDS))
    faults = [
        (STEPS_BETWEEN_FAULTS * n + rng.randrange(10), kind, rng.randrange(2))
        for n, kind in enumerate(kinds, 1)
    ]
    return {"faults": faults, "steps": STEPS_BETWEEN_FAULTS * (len(kinds) + 1)}


def train(box, name, command, schedule, marks):
    """The seconds from first reaching each of these steps to first reaching the next."""
    folder = box.write(f"{name}/schedule.json", json.dumps(schedule)).parent
    job = ["--nproc-per-node", 2, "--max-restarts", 9, HERE / "checkpointing_job.py", folder]
    box.spawn([*command, *job]).wait(0, timeout=900)
    times = [min(float(each.read_text()) for each in folder.glob(f"step-{step}-*")) for step in marks]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def ft_launcher(box):
    """Its command, or None if it does not run here. It is kept out of the tests' environment."""
    target = box.work / "ft"
    subprocess.run(
        [BIN / "pip", "install", "-q", "--no-deps", "--target", target, *FT_LAUNCHER], capture_output=True
    )
    command = [
        "env",
        f"PYTHONPATH={target}",
        sys.executable,
        "-m",
        "nvidia_resiliency_ext.fault_tolerance.launcher",
    ]
    command += ["--standalone", "--ignore-missing-fault-tol-cfg"]
    trial = box.spawn([*command, box.write("nothing.py", "")]).wait()
    if trial.code:
        print(f"ft_launcher does not run here: {trial.err.splitlines()[-1]}")
    return None if trial.code else command


def lost_time():
    schedule = draw_schedule(int(os.environ.get("SEED", 1)))
    marks = [*(step for step, _, _ in schedule["faults"]), schedule["steps"] - 1]
    with world() as (box, _):
        box.env["GLOO_SOCKET_IFNAME"] = "lo"
        torchrun = [BIN / "torchrun", "--standalone"]
        commands = {
            "launch": [BIN / "launch", "--standby"],
            "our defaults": [BIN / "launch"],
            "torchrun": torchrun,
        }
        commands |= {"ft_launcher": command} if (command := ft_launcher(box)) else {}
        calm = train(box, "undisturbed", torchrun, schedule | {"faults": []}, marks)
        lost = {}
        for name, command in commands.items():
            stretches = train(box, name, command, schedule, marks)
            assert_same_weights(box, "undisturbed/checkpoint.pt", f"{name}/checkpoint.pt")
            lost[name] = [took - usual for took, usual in zip(stretches, calm, strict=True)]
    print(
        f"\nfaults (step, kind, rank): {schedule['faults']}\nevery launcher ended with the undisturbed run's weights"
    )
    for kind in KINDS:
        places = [place for place, fault in enumerate(schedule["faults"]) if fault[1] == kind]
        figures = {name: statistics.mean(each[place] for place in places) for name, each in lost.items()}
        compare(
            f"time lost to a {kind}, with --standby", figures, {} if kind == "hang" else {"torchrun": 0.25}
        )


IMPORTS = {
    "transformers": "from transformers import AutoModelForCausalLM, Trainer",
    "Lightning": "import lightning",
    "DeepSpeed": "import deepspeed",
}
AFTER_THE_IMPORTS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
os.write(1, f"reduced at {time.monotonic()}\\n".encode())
time.sleep(600)
"""


def standby():
    def reduced_at(launch, attempt):
        return max(float(launch.wait_for(r"reduced at (\S+)\n", 2 * attempt + n)[1]) for n in (1, 2))

    def rested_standbys(box):
        found = box.processes(having="LAUNCH_STANDBY")
        return len(found) == 2 and all(each.cpu_percent(1) == 0 for each in found) and found

    print("\nfrom a kill to the first collective again with --standby, against a cold start; 2 workers")
    for library, imports in IMPORTS.items():
        colds, restarts = [], []
        for _ in range(4):
            with world() as (box, _):
                script, began = box.write("x.py", imports + AFTER_THE_IMPORTS), time.monotonic()
                launch = box.start("--nproc-per-node", 2, "--max-restarts", 1, "--standby", script)
                colds.append(reduced_at(launch, 0) - began)
                memory = until(lambda box=box: rested_standbys(box))[0].memory_full_info()
                worker = psutil.Process(box.run("status", launch.run_id, "--json").json["ranks"][1]["pid"])
                killed_at = time.monotonic()
                worker.kill()
                restarts.append(reduced_at(launch, 1) - killed_at)
        cold, restart = statistics.median(colds[1:]), statistics.median(restarts[1:])
        print(
            f"  {library:<13}{restart:.2f} s against {cold:.2f} s   ratio {restart / cold:.2f}   target 0.15:"
            f" {met(restart / cold <= 0.15)}   a standby's own memory: {memory.uss / 2**20:.0f} MiB",
            flush=True,
        )


def peak_memory(box, until_done):
    """The most that any one process of ours, on any host, had resident."""
    peak = 0
    while not until_done():
        for process in box.processes():
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
        time.sleep(0.5)
    return f"{peak / 2**20:.0f} MiB"


def large_files():
    print("\none file between two hosts without a shared disk, with --peer-timeout 2")
    for gib in (0.5, 5):
        with world(2) as (box, cluster):
            for name in ("node1", "node2"):
                (box.work / name).mkdir()
                cluster[name].sh(f"mkdir /run/job; mount --bind {box.work}/{name} /run/job")
            with (box.work / "node1/model").open("wb") as file:
                for _ in range(int(gib * 16)):
                    file.write(os.urandom(64 << 20))
            options = ["--workdir", "/run/job", "--share", "model", "--peer-timeout", 2, "--verbose", "--cpu"]
            began = time.monotonic()
            job = box.start(
                *box.hosts("node1", "node2"), *options, "--no-python", "sh", "-c", "echo up; exec sleep 3600"
            )
            peak = peak_memory(box, lambda job=job: "up" in job.out or job.code is not None)
            print(
                f"  --share of {gib} GiB: {time.monotonic() - began:.0f} s, largest process {peak}",
                flush=True,
            )
            began = time.monotonic()
            fetch = box.start("fetch", job.run_id, "model", "--host", "node2", "--to", "home")
            peak = peak_memory(box, lambda fetch=fetch: fetch.code is not None)
            print(f"  launch fetch of {gib} GiB: {time.monotonic() - began:.0f} s, largest process {peak}")
            fetch.wait(0)
            subprocess.run(["cmp", "node1/model", "home/model"], cwd=box.work, check=True)
            silences = job.err.count("-> SILENT")
            print(
                f"  times that a host fell silent meanwhile: {silences}   {met(not silences and job.code is None)}"
            )
            box.run("stop", job.run_id)


if __name__ == "__main__":
    run_cases([lost_time, standby, large_files])
