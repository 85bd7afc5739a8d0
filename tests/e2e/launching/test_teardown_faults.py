"""A fault of the agent's own while it ends a job."""

import pytest
from support import until

FAILS_BESIDE_A_SLEEPER = """
import os, sys, time
if os.environ["RANK"] == "1":
    sys.exit(3)
time.sleep(600)
"""


def run_with_fault(box, module, method, *args):
    """Runs a job whose agent raises in this method. The fault is put into the test's own cache of the agent's code."""
    cache = box.root / "cache"
    env = {"XDG_CACHE_HOME": str(cache)}
    box.run("--cpu", "--no-python", "true", env=env)
    (path,) = cache.glob(f"launcher/*/launcher/agent/{module}.py")
    path.write_text(f"{path.read_text()}\n{method} = lambda *_: 1 / 0\n")
    launch = box.start("--cpu", *args, env=env)
    # The jobs have a grace that is longer than this wait, so an agent that is stuck fails the test.
    until(lambda: launch.code is not None, what=lambda: str(launch))
    box.launches.remove(launch)  # its traceback is meant
    assert "ZeroDivisionError" in launch.err
    return launch


@pytest.mark.parametrize(
    ("module", "method"),
    [("workers/group", "WorkerGroup.dismiss"), ("processes/children", "Children.of_the_job")],
    ids=["at its start", "under way"],
)
def test_an_agent_that_cannot_end_its_workers_leaves_that_to_its_keeper(box, module, method):
    script = box.write("x.py", FAILS_BESIDE_A_SLEEPER)
    launch = run_with_fault(box, module, method, "--nproc-per-node", 2, "--grace", 300, script)
    assert launch.code == 3
    box.assert_nothing_left()


def test_a_fault_beside_the_teardown_does_not_cost_a_restart(box):
    script = box.write("x.py", "import os, sys\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')")
    arguments = ["--max-restarts", 1, "--grace", 300, script]
    launch = run_with_fault(box, "workers/group", "WorkerGroup.close_output", *arguments)
    assert launch.code == 0
