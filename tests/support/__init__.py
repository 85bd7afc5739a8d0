"""What the tests, and the benchmarks, build their worlds from."""

import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
FAULTS = EXAMPLES / "faults"
WORKERS = ROOT / "tests" / "workers"


def until(condition, timeout=120, what=None):
    """Returns the condition's first true value. The timeout only turns a hang into a failure."""
    began = time.monotonic()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > timeout:
            raise AssertionError(f"gave up waiting after {timeout} s: {what() if what else condition}")
        time.sleep(0.02 if waited < 1 else 0.06)
    return value


def lacking(reason):
    """An ordinary user skips what cannot run here. CI must run everything."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_programs(*names):
    for name in names:
        if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
            lacking(f"needs {name}")


def need_root():
    if os.geteuid() != 0:
        lacking("needs root")


def need_module(name):
    import importlib.util

    if importlib.util.find_spec(name) is None:
        lacking(f"needs {name}")


def culprit_line(script):
    """`(name.py:N)`, as reports give the line that a fault script marks."""
    lines = script.read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if line.endswith("# culprit")]
    return f"({script.name}:{number})"
