"""The sandbox's own checks can fail."""

import sys

import pytest
from support import until
from support.sandbox import command_of
from support.terminal import Terminal

IN_A_THREAD = """
import threading
from launcher.common import runtime
threading.Thread(target=runtime.hold_lock, args=["/no/such/folder"]).start()
"""
FAULTY_LAUNCHER = """
import threading
from launcher.cli.main import entry
from launcher.common import runtime
from launcher.supervisor.attempt import Attempt

def fail(*_):
    (thread := threading.Thread(target=runtime.hold_lock, args=["/no/such/folder"])).start()
    thread.join()

Attempt.close = fail
entry()
"""


@pytest.mark.leaves_processes
def test_a_leaked_process_fails_a_test(box):
    box.spawn(["sh", "-c", "sleep 600 &"]).wait(0)
    # In the middle of its exec, a process shows no environment, and would not be found.
    until(lambda: ["sleep", "600"] in map(command_of, box.processes()))
    with pytest.raises(AssertionError, match=r"a leak: .*sleep"):
        box.assert_tidy(timeout=0)


def test_a_traceback_from_one_of_our_threads_fails_a_test(box):
    with pytest.raises(AssertionError, match="a traceback of ours"):
        box.spawn([sys.executable, "-c", IN_A_THREAD]).wait(0)
    box.launches.clear()


def test_a_traceback_on_a_terminal_fails_a_test(box):
    with Terminal() as terminal:
        terminal.wait_for_end(terminal.spawn(box, [sys.executable, "-c", IN_A_THREAD]), 0)
    with pytest.raises(AssertionError, match="a traceback of ours"):
        box.assert_no_traceback()
    box.terminals.clear()


def test_a_traceback_from_a_detached_launcher_fails_a_test(box):
    box.write("x.py", "import os, time\nwhile not os.path.exists('finish'): time.sleep(0.05)")
    box.write("faulty.py", FAULTY_LAUNCHER)
    run_id = box.spawn([sys.executable, "faulty.py", "--cpu", "--detach", "x.py"]).wait(0).out.strip()
    box.write("finish", "")
    box.run("wait", run_id)
    with pytest.raises(AssertionError, match="a traceback of ours"):
        box.assert_no_traceback()
    (box.runs / run_id / "launcher-errors.txt").unlink()


def test_a_fault_in_the_probes_thread_fails_a_test_but_not_the_job(box):
    script = "import os, sys, time\nsys.modules['_launch_probe.sampler'].Sampler.status = None\n"
    box.write("x.py", script + "while not os.path.exists('finish'): time.sleep(0.05)")
    launch = box.start("--cpu", "x.py")
    launch.wait_for("the probe of worker 0 has ended with TypeError")
    box.write("finish", "")
    with pytest.raises(AssertionError, match="a traceback of ours"):
        launch.wait(0)
    box.launches.clear()
