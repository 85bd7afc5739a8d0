"""Random faults at random moments, each beside a bystander job: `soak.py [FAULTS [SEED]]`."""

import itertools
import random
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import world
from support import faults
from support.gpus import build_nvml


def one_fault(case):
    (transport, phase, fault), delay, nvml = case
    env = {"LD_LIBRARY_PATH": nvml}
    with world(0 if transport == "local" else 2, env=env) as (box, cluster):
        box.env |= env | {"STANDIN_GPUS": str(box.root / "gpus")}
        hold = faults.gpu_holder_for(box, cluster, transport)
        bystander = faults.start_bystander(box, cluster, transport)
        try:
            faults.run_fault(box, cluster, transport, phase, fault, hold, lambda: time.sleep(delay))
            expected = len(bystander.everyone) // (2 if fault == "host-power" else 1)
            return "clean" if len(bystander.survivors()) == expected else "bystander hurt"
        except AssertionError as error:
            print(f"{transport} {phase} {fault} after {delay:.2f} s: {error}", file=sys.stderr)
            return (
                "survivors" if "no survivor" in str(error) else "hang" if "gave up" in str(error) else "error"
            )
        finally:
            bystander.destroy()


def main(count=200, seed=1):
    rng = random.Random(seed)
    every = itertools.product(faults.TRANSPORTS, faults.PHASES, faults.FAULTS)
    possible = [case for case in every if faults.is_possible(*case)]
    with TemporaryDirectory() as folder, ProcessPoolExecutor(4) as pool:
        nvml = str(build_nvml(Path(folder)))
        results = Counter(
            pool.map(one_fault, [(rng.choice(possible), rng.uniform(0, 1.6), nvml) for _ in range(count)])
        )
    others = ", ".join(f"{results[kind]} {kind}" for kind in ("survivors", "hang", "bystander hurt", "error"))
    print(f"{count} faults, seed {seed}: {results['clean']} clean, {others}")
    return results["clean"] != count


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
