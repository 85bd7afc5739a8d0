"""Which processes below a watched command are ranks, and how several jobs are followed."""

import json
import signal
import sys

import pytest
from support import FAULTS, WORKERS, culprit_line, until
from support.tools import BIN

# As torchrun does: it starts two ranks, kills the other when one fails, and may start them again.
LAUNCHER = """
import os, subprocess, sys, time
script, port, restarts = sys.argv[1], sys.argv[2], int(sys.argv[3])
for restart in range(restarts + 1):
    env = {**os.environ, "WORLD_SIZE": "2", "MASTER_PORT": port, "TORCHELASTIC_RESTART_COUNT": str(restart)}
    ranks = [subprocess.Popen([sys.executable, script], env={**env, "RANK": n, "LOCAL_RANK": n}) for n in "01"]
    while None in (codes := [each.poll() for each in ranks]) and not any(codes):
        time.sleep(0.02)
    for each in ranks:
        each.kill()
        each.wait()
    if not any(codes):
        sys.exit(0)
raise RuntimeError("ChildFailedError")
"""
FAILS_AT_FIRST = """
import os, time
rank, restart = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
open(f"started-{rank}-{restart}", "w").close()
while restart == "0" and not (rank == "1" and os.path.exists("started-0-0")):
    time.sleep(0.02)
assert restart != "0", "a bad batch"
"""
THREADS = (
    "import json, os\nprint(json.dumps({'threads': len(os.listdir('/proc/self/task'))}) + '\\n', end='')\n"
)


def launcher_of(box, script, restarts=0):
    box.write("ranks.py", LAUNCHER)
    return [sys.executable, "ranks.py", box.write("x.py", script).name, "1", restarts]


def test_the_first_cause_is_named_and_not_the_launchers_error_or_the_peer_that_it_killed(box):
    report = box.run("watch", *launcher_of(box, FAILS_AT_FIRST), expect=1).report
    assert (report["cause"], report["culprits"]) == ("exception", [1])
    assert "AssertionError: a bad batch" in report["summary"] and "ChildFailed" not in report["summary"]
    assert [(each["exit_code"], each["stopped"]) for each in report["ranks"]] == [(137, True), (1, False)]


def test_a_launcher_that_restarts_its_ranks_is_left_to_do_so(box):
    launch = box.run("watch", *launcher_of(box, FAILS_AT_FIRST, restarts=1))
    (finding,) = launch.report["findings"]
    assert (finding["kind"], finding["ranks"]) == ("job-failed", [1]) and "(x.py:7)" in finding["text"]
    assert [each["exit_code"] for each in launch.report["ranks"]] == [0, 0]


def test_only_the_outermost_python_with_rank_variables_gets_a_thread(box):
    box.write("threads.py", THREADS)
    script = "import subprocess, sys\nsubprocess.run([sys.executable, 'threads.py'])\nimport threads\n"
    line = '"$0" threads.py; RANK=0 WORLD_SIZE=1 "$0" x.py'
    box.write("x.py", script)
    launch = box.run("watch", "sh", "-c", line, sys.executable)
    assert [each["threads"] for each in launch.records()] == [1, 1, 2]
    assert len(launch.report["ranks"]) == 1


def test_the_helpers_of_a_process_that_sets_rank_variables_for_itself_are_no_ranks(box):
    box.write("threads.py", THREADS)
    script = "import os, subprocess, sys\nos.environ.update(RANK='0', WORLD_SIZE='2')\n"
    box.write("x.py", script + "subprocess.run([sys.executable, 'threads.py'])")
    launch = box.run("watch", sys.executable, "x.py")
    assert launch.records() == [{"threads": 1}] and launch.report["ranks"] == []


def test_a_launcher_that_has_its_nodes_rank_in_its_variables_is_no_rank(box):
    command = launcher_of(box, "")
    launch = box.run("watch", "env", "RANK=0", "WORLD_SIZE=1", *command)
    assert len(launch.report["ranks"]) == 2 and "warning" not in launch.err


def test_the_hook_does_nothing_in_a_process_outside_the_run(box):
    """As in a job that the command submits to Slurm, which gets the whole environment."""
    script = (
        "import json, os, time\njson.dump(dict(os.environ), open('e', 'w'))\nos.rename('e', 'env.json')\n"
    )
    launch = box.start("watch", sys.executable, box.write("x.py", script + "time.sleep(600)"))
    until((box.work / "env.json").exists)
    env = json.loads((box.work / "env.json").read_text()) | {"RANK": "0", "WORLD_SIZE": "1"}
    outsider = [
        sys.executable,
        "-c",
        THREADS + "assert type(os.kill).__name__ == 'builtin_function_or_method'",
    ]
    assert "LAUNCH_WATCH" in env and box.spawn(outsider, env).wait(0).json == {"threads": 1}
    launch.signal(signal.SIGINT)
    assert launch.wait(130).report["ranks"] == []
    after = box.spawn(outsider, env).wait(0)
    assert (after.json, after.err) == ({"threads": 1}, "")


def test_the_users_own_sitecustomize_runs_in_every_python(box):
    box.write("own/sitecustomize.py", "import os\nos.write(1, b'own\\n')")
    launch = box.run("watch", "--env", f"PYTHONPATH={box.work}/own", *launcher_of(box, ""))
    assert launch.out == "own\n" * 3


def test_a_job_that_the_command_leaves_in_the_background_is_waited_for(box):
    box.write("x.py", "import os, time\nprint('up')\nwhile not os.path.exists('finish'): time.sleep(0.05)")
    line = 'RANK=0 WORLD_SIZE=1 "$0" x.py > out & until [ -s out ]; do sleep 0.05; done; echo $$ > shell'
    launch = box.start("watch", "--grace", "0", "sh", "-c", line, sys.executable)
    until(lambda: (box.work / "shell").exists() and (box.work / "shell").read_text())
    shell = int((box.work / "shell").read_text())
    until(lambda: shell not in [each.pid for each in box.processes()])
    until(lambda: box.run("status", launch.run_id, "--json").json["ranks"][0]["state"] == "running")
    box.write("finish", "")
    assert [(each["exit_code"], each["stopped"]) for each in launch.wait(0).report["ranks"]] == [(0, False)]


def torchrun(script, *options):
    return f"{BIN / 'torchrun'} --standalone --nproc-per-node 2 {' '.join(options)} {script}"


@pytest.mark.torch
@pytest.mark.exhaustive
def test_jobs_in_turn_are_each_followed_and_the_time_between_them_is_no_stall(box):
    line = f"{torchrun(WORKERS / 'allreduce.py')} && sleep 12 && {torchrun(FAULTS / 'spins.py')}"
    launch = box.run(
        "watch", "--cpu", "--stall-timeout", "10", "--progress-timeout", "10", "sh", "-c", line, expect=124
    )
    assert launch.report["culprits"] == [1] and culprit_line(FAULTS / "spins.py") in launch.report["summary"]


@pytest.mark.torch
@pytest.mark.exhaustive
def test_torchruns_own_restart_is_followed(box):
    box.write("setting.py", (FAULTS / "setting.py").read_text())
    raises = (FAULTS / "raises.py").read_text().replace("if FAULTY", "if FIRST and FAULTY")
    box.write("x.py", f"import os\nFIRST = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n{raises}")
    env = {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"
    }  # the old ranks' addresses in a shared store mislead Gloo
    launch = box.run("watch", "--cpu", "sh", "-c", torchrun("x.py", "--max-restarts", "2"), env=env)
    assert [(each["kind"], each["ranks"]) for each in launch.report["findings"]] == [("job-failed", [1])]


@pytest.mark.torch
@pytest.mark.repeat
def test_two_jobs_at_once_get_stacks_and_crashes_but_no_stall_verdict(box):
    box.write("setting.py", (FAULTS / "setting.py").read_text())
    waits = "import os, time\nfrom setting import reduce, FAULTY\nfor step in reduce():\n"
    waits += "    print(f'at {step}\\n', end='')\n    while FAULTY and not os.path.exists('finish'): time.sleep(0.05)\n"
    box.write("waits.py", waits)
    box.write("fails.py", waits + "    assert not FAULTY, 'a bad batch'\n")
    line = f"{torchrun('waits.py')} & {torchrun('fails.py')}; code=$?; wait; exit $code"
    launch = box.start("watch", "--cpu", "--stall-warning", "1", "sh", "-c", line)
    launch.wait_for("at 0", 4)
    launch.wait_for("separate jobs at the same time")
    told = len(launch.err)

    def scripts():
        ranks = box.run("stacks", launch.run_id, "--json").json["ranks"]
        return sorted(frame["file"] for each in ranks for frame in each["stack"][-1:])

    until(lambda: scripts() == ["fails.py", "fails.py", "waits.py", "waits.py"])
    assert "stalled" not in launch.err[told:]
    box.write("finish", "")
    report = launch.wait(1).report
    assert report["culprits"] == [1] and "(fails.py:6)" in report["summary"]
