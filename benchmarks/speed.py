"""How accurate the split of a step is, how soon a slow GPU is named, and how often a healthy job gets a finding."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import met, run_cases, world
from support import WORKERS
from support.builds import NEWEST, folder_of, simulator_variables
from support.findings import SLOW, kinds
from support.gpus import build_nvml, gpu, set_gpus

CUDA = folder_of(NEWEST)
PACES = ["evaluation", "warm-up", "cache", "checkpoints", "accumulation", "jitter", "epochs"]
MENDED = ["slow_input", "uneven_lengths", "garbage", "slows_down", "leaks_memory", "fills_disk"]


def run(device, *words, workers=2, **env):
    """Its report, its output's JSON lines, its events and the kinds of its findings."""
    with world() as (box, _):
        options = ["--cpu", "--python", sys.executable]
        if device == "simulated GPU":
            box.env |= {"LD_LIBRARY_PATH": str(build_nvml(box.root)), "STANDIN_GPUS": str(box.root / "gpus")}
            set_gpus(box.root, *(gpu(f"GPU-{n}") for n in range(workers)))
            options, env = ["--python", CUDA / "bin/python"], env | simulator_variables(CUDA, box)
        options += [f"--env={name}={value}" for name, value in (env | {"PYTHONPATH": SLOW}).items()]
        launch = box.start(*options, "--nproc-per-node", workers, "--preload", "torch,torch._dynamo", *words)
        launch.wait(0, 600)
        events = [json.loads(line) for line in (launch.folder / "events.jsonl").read_text().splitlines()]
        return launch.report, launch.records(), {each["event"]: each for each in events}, kinds(launch)


def accuracy():
    cases = [
        (device, library, scale)
        for device in ("Gloo", "simulated GPU")
        for library in ("ddp", "fsdp")
        for scale in (1, 0.1)
    ]

    def worst_error(case):
        device, library, scale = case
        script = [
            WORKERS / "known_split.py",
            "--library",
            library,
            "--scale",
            scale,
            "--steps",
            int(60 / scale),
        ]
        report, truths, _, _ = run(device, *["--gpu-timing"] * (library == "fsdp"), *script)
        pairs = [(report["ranks"][truth.pop("rank")]["split"], truth) for truth in truths]
        return max((abs(split[phase] - truth[phase]), phase) for split, truth in pairs for phase in truth)

    print("\nthe largest error of any rank's share, in a minute of training")
    with ThreadPoolExecutor(4) as pool:
        for (device, library, scale), (error, phase) in zip(cases, pool.map(worst_error, cases), strict=True):
            print(
                f"  {device}, {library}, {scale} s: {100 * error:.1f} points ({phase})   {met(error <= 0.05)}"
            )


def slow_devices():
    cases = [(library, workers) for library in ("ddp", "fsdp") for workers in (2, 4)]

    def named_at(case):
        library, workers = case
        script = [SLOW / "slow_hardware.py", "--library", library, "--steps", 200, "--seconds", 0.2]
        timing = ["--gpu-timing"] * (library == "fsdp")
        report, _, events, found = run(
            "simulated GPU", *timing, *script, workers=workers, SIMGPU_SLOW="1:1.15"
        )
        if (found, report["slow_ranks"]) != (["device"], [1]):
            return f"MISSED: {found}, ranks {report['slow_ranks']}"
        early = events["Exited"]["time"] - events["Drag"]["time"]
        return f"named by about step {200 - early / report['ranks'][0]['step_seconds']:.0f}"

    print("\na simulated GPU that is 15% slower, with steps of 0.2 s")
    with ThreadPoolExecutor(2) as pool:
        for (library, workers), result in zip(cases, pool.map(named_at, cases), strict=True):
            print(f"  {library}, {workers} ranks: {result}")


def healthy_runs():
    """Each is a device, the script with its arguments, and the number of workers."""
    paces = WORKERS / "healthy" / "paces.py"
    for seed, device in enumerate(("Gloo", "simulated GPU")):
        for n, chosen in enumerate([*([each] for each in PACES), PACES]):
            yield device, [paces, *chosen, "--seed", seed], 2 + n % 2
            yield device, ["--gpu-timing", paces, *chosen, "--seed", seed + 2, "--library", "fsdp"], 2
        yield from ((device, [SLOW / f"{name}.py", "--mended", "--steps", 300], 2) for name in MENDED)
        yield device, [paces, *PACES], 1
        yield device, [SLOW / "slow_hardware.py", "--steps", 400], 4
        yield device, ["--gpu-timing", WORKERS / "healthy" / "bubbles.py"], 3


def false_findings():
    cases = list(healthy_runs())
    with ThreadPoolExecutor(5) as pool:
        results = list(pool.map(lambda case: run(case[0], *case[1], workers=case[2]), cases))
    for (device, words, workers), (report, *_) in zip(cases, results, strict=True):
        for finding in (*report["slow"], *report["findings"]):
            print(f"\n{device}, {workers} workers, {' '.join(map(str, words))}\n{finding['text']}")
    count = sum(len(found) for *_, found in results)
    print(f"\n{count} false findings in {len(cases)} healthy runs: {met(count == 0)}")


if __name__ == "__main__":
    run_cases([accuracy, slow_devices, false_findings])
