"""What the benchmarks share. They build their worlds as the tests do."""

import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.cluster import Cluster  # noqa: E402
from support.sandbox import Sandbox  # noqa: E402

BIN = Path(sys.executable).parent
_CACHE = tempfile.TemporaryDirectory()


@contextlib.contextmanager
def world(nodes=0, **how):
    """A sandbox, and its cluster if it has nodes. Other tools reach them through an `ssh` on PATH."""
    with contextlib.ExitStack() as stack:
        box = stack.enter_context(contextlib.closing(Sandbox(_CACHE.name)))
        box.env["PATH"] = f"{box.work}/bin:{BIN}:{box.env['PATH']}"
        cluster = stack.enter_context(contextlib.closing(Cluster(box, nodes, **how))) if nodes else None
        if cluster:
            box.write("bin/ssh", f'#!/bin/sh\nexec /usr/bin/ssh -F {cluster.ssh_config} "$@"\n').chmod(0o755)
        yield box, cluster


def medians(contestants, rounds):
    """Takes turns, so that a drift in the machine's speed hits all alike. The first round only warms caches."""
    results = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, measure in contestants.items():
            results[name].append(measure())
    return {name: statistics.median(values[1:]) for name, values in results.items()}


def compare(title, figures, targets, unit="s"):
    """`targets` gives, for some peers, the highest ratio of `launch` to it that is aimed for."""
    print(f"\n{title}\n  {'launch':<12}{figures['launch']:8.2f} {unit}")
    for name, value in figures.items():
        if name != "launch":
            ratio = figures["launch"] / value
            verdict = f"   target {targets[name]}: {met(ratio <= targets[name])}" if name in targets else ""
            print(f"  {name:<12}{value:8.2f} {unit}   ratio {ratio:.2f}{verdict}", flush=True)


def met(condition):
    return "met" if condition else "MISSED"


def run_cases(cases):
    """All of them, or those named on the command line."""
    by_name = {case.__name__: case for case in cases}
    if unknown := set(sys.argv[1:]) - set(by_name):
        sys.exit(f"no case {', '.join(unknown)}; there are: {', '.join(by_name)}")
    print(f"{os.cpu_count()} cores, Python {sys.version.split()[0]}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
