"""A watched command whose ranks are out of sight is told why."""

import sys

import pytest

BUSY = """
import os, time
while not os.path.exists("release"):
    sum(range(300_000))
    time.sleep(0.02)
"""
RANK = "RANK=0 WORLD_SIZE=1"


def warning_for(box, script, pattern, *options):
    box.write("busy.py", BUSY)
    box.write("run.sh", script.replace("python", sys.executable))
    launch = box.start("watch", "--cpu", *options, "bash", "run.sh")
    launch.wait_for(pattern)
    box.write("release", "")
    assert launch.wait(0).err.count("launch: warning") == 1, launch.err
    return launch.err


@pytest.mark.parametrize(
    ("script", "remedy"),
    [
        (f"{RANK} python -c ''\nexport PYTHONPATH=.\n{RANK} python busy.py", "PYTHONPATH=.:$PYTHONPATH"),
        (f"env -i {RANK} python busy.py", "cleared environment"),
        pytest.param(f"{RANK} python -I busy.py", "Remove -I.", marks=pytest.mark.exhaustive),
        pytest.param(
            "PYTHONPATH=. python -m torch.distributed.run --standalone busy.py",
            "PYTHONPATH=.:$PYTHONPATH",
            marks=[pytest.mark.exhaustive, pytest.mark.torch],
        ),
    ],
    ids=["replaced-after-a-job", "cleared", "isolated", "torchrun"],
)
def test_a_rank_without_the_hook_is_told_of_even_without_a_timeout(box, script, remedy):
    assert remedy in warning_for(box, script, "ranks cannot be seen")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("python busy.py", "joined no process group"),
        ("until [ -e release ]; do /bin/true; sleep 0.001; done", "does not seem to be Python"),
    ],
    ids=["single-process", "shell"],
)
def test_with_a_timeout_a_busy_command_without_ranks_is_told_after_a_while(box, script, reason):
    assert reason in warning_for(box, script, "no rank has been seen", "--stall-timeout", "5m")


LEAVES_A_HELPER = """
import os, subprocess, sys
subprocess.Popen([sys.executable, "helper.py"], env=os.environ | {"PYTHONPATH": "."})
"""
HELPER = "import time\nwhile time.process_time() < 2.5:\n    pass\nopen('done', 'w')"


def test_a_helper_that_a_rank_leaves_behind_is_no_hidden_rank(box):
    box.write("rank.py", LEAVES_A_HELPER)
    box.write("helper.py", HELPER)
    script = f"{RANK} {sys.executable} rank.py; until [ -e done ]; do sleep 0.1; done"
    assert "cannot be seen" not in box.run("watch", "--cpu", "bash", "-c", script).err
