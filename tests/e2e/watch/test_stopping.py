"""However a watched command saves when it is stopped, it gets to do so, and does not go on to its next step."""

import signal
import sys

import pytest

SAVING = """
import os, signal, sys, time
def save(*_):
    print("saving\\n", end="", file=sys.stderr)
    while not os.path.exists("finish"):
        time.sleep(0.02)
    print("x" * 200_000)
    open("saved", "w").close()
    sys.exit(0)
def train():
    print("ready\\n", end="", file=sys.stderr)
    time.sleep(600)
"""
ON_SIGTERM = SAVING + "signal.signal(signal.SIGTERM, save)\ntrain()"
ON_SIGUSR1 = SAVING + "signal.signal(signal.SIGUSR1, save)\ntrain()"
ON_CTRL_C = SAVING + "try:\n    train()\nexcept KeyboardInterrupt:\n    save()"
RANK = 'RANK=0 WORLD_SIZE=1 "$0" x.py'
START = """
import os, signal, subprocess, sys, time
def start(rank, *words):
    return subprocess.Popen([sys.executable, *words], env={**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"})
"""
DRIVER = START + "start(0, 'x.py').wait()\nos.remove('saved')"
KILLS_THE_REST = (
    START
    + """
peer = start(1, '-c', 'import time; print("ready", flush=True); time.sleep(600)')
rank = start(0, 'x.py')
peer.wait()
rank.kill()
"""
)
FORWARDS = (
    START
    + """
rank = start(0, 'x.py')
signal.signal(signal.SIGTERM, lambda *_: rank.send_signal(signal.SIGUSR1))
print('ready', flush=True)
rank.wait()
"""
)


@pytest.mark.parametrize(
    ("script", "command", "ready", "signum"),
    [
        pytest.param(ON_CTRL_C, f"{RANK}; rm saved", 1, signal.SIGINT, id="KeyboardInterrupt"),
        pytest.param(ON_SIGTERM, f"out=$({RANK}); rm saved", 1, signal.SIGINT, id="output read by the shell"),
        pytest.param(ON_SIGTERM, DRIVER, 1, signal.SIGINT, id="a driver in Python"),
        pytest.param(ON_SIGTERM, KILLS_THE_REST, 2, signal.SIGTERM, id="a launcher that kills"),
        pytest.param(ON_SIGUSR1, FORWARDS, 2, signal.SIGTERM, id="a parent that forwards"),
        pytest.param(
            ON_SIGUSR1, f"trap 'kill -USR1 $!; wait' TERM; {RANK} & wait", 1, signal.SIGINT, id="a trap"
        ),
    ],
)
def test_the_checkpoint_is_saved_and_kept(box, script, command, ready, signum):
    box.write("x.py", script)
    words = (
        [sys.executable, "-c", command] if "import" in command else ["bash", "-c", command, sys.executable]
    )
    launch = box.start("watch", "--grace", "4m", *words)
    launch.wait_for("ready", ready)
    launch.signal(signum)
    launch.wait_for("saving")
    box.run("status", launch.run_id)  # whoever would cut the save short has done so by now
    box.write("finish", "")
    assert launch.wait(128 + signum).report["notes"] == [] and (box.work / "saved").exists()


def test_a_scripts_exit_trap_gets_to_copy_the_checkpoint(box):
    box.write("x.py", ON_SIGTERM)
    box.write("finish", "")
    line = f"trap 'sh -c \"sleep 1; cp saved copied\"' EXIT; {RANK}"
    launch = box.start("watch", "--grace", "4m", "bash", "-c", line, sys.executable)
    launch.wait_for("ready")
    launch.signal(signal.SIGTERM)
    launch.wait(143)
    assert (box.work / "copied").exists()
