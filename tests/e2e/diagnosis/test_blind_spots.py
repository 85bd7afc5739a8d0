"""Where the diagnosis cannot see, or breaks down, it says so once, and the job does not suffer."""

import sys

import pytest

WAITS_FOR_A_FILE = "import os, time\nwhile not os.path.exists('finish'):\n    time.sleep(0.05)\n"


def said_once(box, launch, words):
    launch.wait_for(words)
    box.write("finish", "")
    assert launch.wait(0).err.count("warning") == 1, str(launch)


def test_no_probe_with_a_stall_timeout(box):
    box.write("x.py", WAITS_FOR_A_FILE)
    launch = box.start("--cpu", "--no-probe", "--stall-timeout", "5", "x.py")
    said_once(box, launch, "--stall-timeout cannot fire with --no-probe")
    assert "warning" not in box.run("--cpu", "--no-probe", "x.py").err


def test_a_worker_that_the_probe_cannot_enter(box):
    box.write("x.py", WAITS_FOR_A_FILE)
    launch = box.start("--cpu", "--stall-timeout", "5", "--no-python", sys.executable, "-I", "x.py")
    said_once(box, launch, "no probe runs in rank 0")


def test_gevent(box):
    box.write("x.py", f"from gevent import monkey\nmonkey.patch_all()\n{WAITS_FOR_A_FILE}")
    said_once(
        box, box.start("--cpu", "--nproc-per-node", "2", "x.py"), "gevent has replaced the threads of rank"
    )
    box.write("y.py", "import gevent.monkey, time\ntime.sleep(2)")
    assert "warning" not in box.run("--cpu", "y.py").err


@pytest.mark.torch
def test_a_probe_that_keeps_failing(box):
    """As on a torch whose private parts have changed."""
    script = "import torch, torch.distributed as d\nd.init_process_group('gloo')\n"
    script += "import json; json.JSONDecoder.decode = None\nd.barrier()\n"
    box.write("x.py", script + WAITS_FOR_A_FILE)
    said_once(box, box.start("--cpu", "x.py"), r"the probe keeps failing in rank 0 \(TypeError")


@pytest.mark.torch
def test_an_untested_torch(box):
    version = (
        "import sys, types\nreal = __import__('importlib.machinery').machinery.SourceFileLoader.exec_module\n"
    )
    version += "def load(self, module):\n    real(self, module)\n    if module.__name__ == 'torch.version':\n"
    version += "        module.__version__ = '2.99.0'\n"
    version += "__import__('importlib.machinery').machinery.SourceFileLoader.exec_module = load\n"
    box.write(
        "x.py", f"{version}import torch.distributed as d\nd.init_process_group('gloo')\n{WAITS_FOR_A_FILE}"
    )
    said_once(box, box.start("--cpu", "x.py"), "not tested with torch 2.99.0")


BROKEN = """
import importlib, sys
from launcher.cli.main import entry

def fault(*_):
    open("finish", "w").close()
    raise RuntimeError("a bug of ours")

module, _, name = sys.argv.pop(1).partition(":")
*owners, name = name.split(".")
owner = importlib.import_module(f"launcher.{module}")
setattr(getattr(owner, owners[0]) if owners else owner, name, fault)
entry()
"""


@pytest.mark.parametrize(
    "part",
    [
        "diagnosis.attempt_state:AttemptState.hear",
        "diagnosis.watchdog:Watchdog.tick",
        "diagnosis.watchdog:Watchdog.wants_a_look",
    ],
)
def test_a_fault_in_the_diagnosis_costs_only_the_diagnosis(box, part):
    box.write("x.py", f"{WAITS_FOR_A_FILE}time.sleep(1.5)\nprint('trained')")
    launch = box.spawn([sys.executable, "-c", BROKEN, part, "--cpu", "x.py"]).wait(0)
    assert (
        launch.out == "trained\n" and launch.err.count("the diagnosis broke down (RuntimeError: a bug") == 1
    )


def test_a_fault_in_the_verdict_costs_neither_the_exit_code_nor_the_restart(box):
    box.write("x.py", "print('attempt'); raise SystemExit(7)")
    argv = [
        sys.executable,
        "-c",
        BROKEN,
        "diagnosis.failure.causes:rank_at_fault",
        "--cpu",
        "--max-restarts",
        "1",
        "x.py",
    ]
    launch = box.spawn(argv).wait(7)
    assert launch.out == "attempt\n" * 2 and launch.report["clean"]
    assert launch.report["culprits"] == [] and "broke down" in launch.report["summary"]
    assert launch.report["cause"] == "failed"
