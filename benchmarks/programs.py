"""Random correct programs on real workers, under an impatient watchdog: `programs.py [PROGRAMS [SEED]]`.

None may be ended. Every fourth is run again with one rank asleep, and no other rank may be named. They run on Gloo,
and every other one on NCCL over the simulated GPU if `make test-cuda` has installed it.
"""

import json
import random
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from harness import world
from support import WORKERS, until
from support.builds import NEWEST, folder_of, simulator_variables
from support.programs import make_program

SIMULATED = folder_of(NEWEST)
ASLEEP = 3600


def start(box, program, delays, on_nccl, *more):
    box.write("program.json", json.dumps([*program, delays]))
    options = ["--cpu", "--nproc-per-node", len(program.steps)]
    if on_nccl:
        options = [*box.hosts(f"localhost slots={len(program.steps)}"), "--no-gpu-check"]
        options += ["--python", SIMULATED / "bin" / "python"]
        options += [f"--env={name}={value}" for name, value in simulator_variables(SIMULATED, box).items()]
    argv = [*options, "--preload", "torch", "--stall-warning", "0.5", *more, WORKERS / "program.py"]
    return box.start(*argv, "program.json")


def one_program(case):
    number, seed = case
    rng, on_nccl = random.Random(seed), number % 2 and SIMULATED.exists()
    program = make_program(rng)
    delays = [[rng.uniform(1, 3) * (rng.random() < 0.12) for _ in steps] for steps in program.steps]
    backend = "NCCL" if on_nccl else "Gloo"
    with world() as (box, _):
        launch = start(box, program, delays, on_nccl).wait()
        results = [(backend, "ended" if launch.code else "warned" if "stalled" in launch.err else "quiet")]
        if number % 8 < 2:
            faulty = rng.choice([rank for rank, steps in enumerate(program.steps) if len(steps) > 1])
            delays = [[0] * len(steps) for steps in program.steps]
            delays[faulty][0] = ASLEEP
            launch = (
                start(box, program, delays, on_nccl, "--stall-timeout", "8") if not launch.code else launch
            )
            others = len(program.steps) - 1 - bool(on_nccl and faulty)  # there rank 0 stays to the end
            events = launch.folder / "events.jsonl"
            until(
                lambda: (
                    launch.code is not None
                    or (events.exists() and events.read_text().count('"Exited"') >= others)
                )
            )
            launch.signal(signal.SIGINT)
            culprits = launch.wait().report["culprits"]
            results.append(
                (backend, "named" if culprits == [faulty] else "misnamed" if culprits else "unnamed")
            )
        if {"ended", "misnamed"} & {result for _, result in results}:
            print(f"program {number}, seed {seed}: {program}\n{launch}", file=sys.stderr)
    return results


def main(count=100, seed=1):
    rng = random.Random(seed)
    with ProcessPoolExecutor(3) as pool:
        each = pool.map(one_program, [(number, rng.getrandbits(32)) for number in range(count)])
        results = Counter(result for found in each for result in found)
    for backend in sorted({backend for backend, _ in results}):
        n = {
            kind: results[backend, kind]
            for kind in ("quiet", "warned", "ended", "named", "unnamed", "misnamed")
        }
        print(
            f"{backend}, seed {seed}: {n['quiet'] + n['warned'] + n['ended']} correct programs, of which "
            f"{n['warned']} stalled for a while and {n['ended']} were ended; with a fault, {n['named']} named "
            f"rightly, {n['unnamed']} not named, {n['misnamed']} named wrongly"
        )
    return any(kind in ("ended", "misnamed") for _, kind in results)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
