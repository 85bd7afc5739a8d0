"""How soon trouble is noticed, how often it is seen where there is none, and what the probe costs."""

import json
import re
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from harness import HERE, met, run_cases, world
from support import until
from support.jobs import FAMILY, Family

FAULTS = HERE.parent / "examples" / "faults"
TWO = ["--nproc-per-node", 2]
TIMED_TRAINING = """
import gc, json, sys, threading, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))))
optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0), torch.ones(512, 256)
# The machine's speed drifts by more than the probe costs, so it is switched on and off within one run.
(probe,) = [each for each in gc.get_objects() if "_launch_probe.main.Probe" in repr(type(each))]
(thread,) = set(sys._current_frames()) - {threading.get_ident()}
clock = time.pthread_getcpuclockid(thread)
seconds, cpu = {True: [], False: []}, time.clock_gettime(clock)
for block in range(1600):
    probed = block % 4 in (0, 3)
    probed or probe._working.acquire()
    began = time.perf_counter()
    for _ in range(10):
        model(inputs).sum().backward()
        optimizer.step()
    seconds[probed].append(time.perf_counter() - began)
    probed or probe._working.release()
if dist.get_rank() == 0:
    print(json.dumps({"with": seconds[True], "without": seconds[False], "cpu": time.clock_gettime(clock) - cpu}))
dist.destroy_process_group()
"""


def overhead():
    with world() as (box, _):
        box.write("x.py", TIMED_TRAINING)
        (seconds,) = box.start(*TWO, "x.py").wait(0, 600).records()
    ratios = [probed / plain for probed, plain in zip(seconds["with"], seconds["without"], strict=True)]
    cost, error = statistics.median(ratios) - 1, 1.25 * statistics.stdev(ratios) / len(ratios) ** 0.5
    step = statistics.median(seconds["without"]) * 100
    print(
        f"\nthe probe adds {cost:.2%} (standard error {error:.2%}) to a {step:.0f} ms step: {met(cost < 0.01)}"
    )
    share = seconds["cpu"] / sum(seconds["with"])
    print(f"  its thread runs for {share:.2%} of the training's time: {met(share < 0.01)}")


TINY_STEPS = """
import json, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer, inputs, seconds = torch.optim.SGD(model.parameters(), lr=0), torch.ones(1, 1), []
for block in range(100):
    began = time.thread_time()
    for _ in range(100):
        model(inputs).sum().backward()
        optimizer.step()
    seconds.append((time.thread_time() - began) / 100)
print(json.dumps({"least": min(seconds)}))
dist.destroy_process_group()
"""


def hooks():
    """They cannot be switched off within a run, so steps that do next to nothing are compared between runs."""
    with world() as (box, _):
        box.write("x.py", TINY_STEPS)
        runs = [
            [box.run(*how, "--cpu", "x.py").records()[0]["least"] for how in ([], ["--no-probe"])]
            for _ in range(4)
        ]
    probed, plain = (min(each) * 1e6 for each in zip(*runs, strict=True))
    print(
        f"\nthe probe's hooks add {probed - plain:.0f} microseconds to a DDP step ({probed:.0f} against {plain:.0f})"
    )


def slow_rank_run(library, load):
    with world() as (box, _):
        options = [*TWO, "--stall-warning", 10, "--preload", "torch,torch._dynamo"]
        launch = box.run(*options, FAULTS / "slow_rank.py", "--library", library, "--load", load)
        events = [json.loads(line) for line in (launch.folder / "events.jsonl").read_text().splitlines()]
        return launch.report, launch.err, {event["event"]: event for event in events}


def false_alarms():
    runs = [(("ddp", "fsdp", "horovod")[n % 3], ("even", "rotating")[n % 2]) for n in range(20)]
    with ThreadPoolExecutor(5) as pool:
        # That the load rotates is a true finding.
        alarms = sum(
            bool(re.search("warning(?!: the slowest rank changes)", err))
            for _, err, _ in pool.map(lambda run: slow_rank_run(*run), runs)
        )
    print(f"\n{alarms} false alarms in {len(runs)} healthy runs of 100 steps: {met(alarms == 0)}")


def slow_ranks():
    print("\na rank that needs 50 ms more for a 400 ms step")
    libraries = ["ddp", "fsdp", "horovod"]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda library: slow_rank_run(library, "slow"), libraries))
    for library, (report, _, events) in zip(libraries, results, strict=True):
        assert report["slow_ranks"] == [1], report
        step = 100 - (events["Exited"]["time"] - events["Slow"]["time"]) / report["ranks"][0]["step_seconds"]
        print(f"  {library}: named at about step {step:.0f}, costing {report['slow'][0]['share']:.0%}")


def stall_latency():
    delays = []
    for _ in range(5):
        with world() as (box, _):
            script = (
                (FAULTS / "spins.py")
                .read_text()
                .replace("any(", "print('from', __import__('time').monotonic()), any(")
            )
            box.write("x.py", script)
            launch = box.start(*TWO, "--stall-warning", 5, "x.py", env={"PYTHONPATH": str(FAULTS)})
            launch.wait_for("stalled for")
            delays.append(time.monotonic() - float(re.search(r"from (\S+)", launch.out)[1]) - 5)
    print(f"\na stall is explained at most {max(delays):.1f} s after --stall-warning: {met(max(delays) < 2)}")


def teardown():
    def kill(job):
        began = time.monotonic()
        job.launch.signal(signal.SIGKILL)
        job.await_no_survivor()
        return time.monotonic() - began

    killed, stopped, lost, alone = [], [], [], []
    for _ in range(5):
        with world(2) as (box, cluster):
            options = [*box.hosts("node[1-2] slots=2"), "--peer-timeout", 5, FAMILY]
            job = Family(box.start(*options), 4, cluster)
            killed.append(kill(job))
            job = Family(box.start(*options), 4, cluster)
            job.launch.signal(signal.SIGSTOP)
            time.sleep(7)  # until the agents have stopped expecting it
            stopped.append(kill(job))
            job = Family(box.start(*options), 4, cluster)
            cluster.cut("node2")
            began = time.monotonic()
            job.launch.wait(69)
            lost.append(time.monotonic() - began - 5)
            until(lambda job=job: not job.survivors())
            alone.append(time.monotonic() - began - 5)
    print(f"\nlauncher killed: all 24 processes gone within {max(killed):.2f} s: {met(max(killed) < 2)}")
    print(f"  and if it was suspended, within {max(stopped):.2f} s: {met(max(stopped) < 2)}")
    print(f"cable pulled: exit 69 at most {max(lost):.1f} s after --peer-timeout: {met(max(lost) < 3)}")
    print(f"  and nothing left on the cut-off host {max(alone):.1f} s after it")


if __name__ == "__main__":
    run_cases([teardown, stall_latency, overhead, hooks, slow_ranks, false_alarms])
