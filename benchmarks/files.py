"""The state machine of tests/simulation/files for many sequences: `files.py [SEQUENCES [FIRST SEED]]`."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import harness  # noqa: F401 - puts the tests' folder on the path
from simulation.files.machine import run_sequences
from simulation.files.world import TALLY

PER_SEED = 100


def one_seed(seed):
    TALLY.clear()
    run_sequences(PER_SEED, seed)
    return TALLY


def main(count=2000, first=1):
    with ProcessPoolExecutor() as pool:
        tally = sum(pool.map(one_seed, range(first, first + count // PER_SEED)), Counter())
    print(f"{count:,} sequences, and no broken promise:", dict(tally.most_common()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
