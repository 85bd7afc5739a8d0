"""A plain launch that should have been `launch watch` is told so, and a healthy one is not."""

import os
import sys

import pytest

ONE = ["--cpu", "--nproc-per-node", "1"]
TWO = ["--cpu", "--nproc-per-node", "2"]
AWAIT_RELEASE = "import os, time\nwhile not os.path.exists('release'):\n    time.sleep(0.05)\n"
RUN_TORCHRUN = "import subprocess\nsubprocess.run(['bin/torchrun', 'x.py'], check=True)\n"
FSDP = "distributed_type: FSDP\nmixed_precision: bf16\n"
with_torch = [pytest.mark.torch, pytest.mark.exhaustive]


@pytest.fixture(autouse=True)
def our_tools_on_the_path(box):
    box.env["PATH"] = f"{os.path.dirname(sys.executable)}:{box.env['PATH']}"


def stand_in_for_torchrun(box, code=""):
    """It is known by its name, so it need not spend seconds on importing torch."""
    box.write("bin/torchrun", f"#!{sys.executable}\n{code}").chmod(0o755)


def only_warning(launch):
    assert launch.err.count("launch: warning") == 1, launch.err
    return launch.err


def test_a_launcher_in_a_shell_script_gets_one_warning_with_the_command(box):
    stand_in_for_torchrun(box)
    box.write("run.sh", "bin/torchrun x.py")
    err = only_warning(box.run(*TWO, "--grace", "7", "--no-python", "bash", "run.sh", "a b"))
    assert "each of the 2 workers starts its own ranks with torchrun" in err
    assert "Write: launch watch --cpu --grace 7 bash run.sh 'a b'\n" in err


def test_a_single_worker_that_runs_a_launcher_for_a_moment_is_told(box):
    stand_in_for_torchrun(box)
    box.write("go.py", RUN_TORCHRUN)
    err = only_warning(box.run(*ONE, "go.py"))
    assert (
        "the worker starts its own ranks with torchrun" in err and "launch watch --cpu python go.py\n" in err
    )


def test_a_launcher_that_no_probe_sees_start_is_found_while_it_runs(box):
    stand_in_for_torchrun(box, AWAIT_RELEASE)
    box.write("run.sh", "sleep 2\nexec bin/torchrun x.py")
    launch = box.start(*ONE, box.write("go.py", "import os\nos.system('bash run.sh')"))
    launch.wait_for("starts its own ranks with torchrun")
    box.write("release", "")
    only_warning(launch.wait(0))


def test_subprocesses_with_ranks_of_their_own_count_and_those_that_inherit_do_not(box):
    code = "import os, subprocess, sys\nsubprocess.run([sys.executable, '-c', ''], env=os.environ | {})"
    assert "warning" not in box.run(*TWO, box.write("go.py", code)).err
    box.write("go.py", code.replace("{}", "{'RANK': '3', 'WORLD_SIZE': '4'}"))
    assert "starts its own ranks with subprocess" in only_warning(box.run(*TWO, "go.py"))


def test_the_tasks_of_a_sweep_may_each_run_a_launcher(box):
    stand_in_for_torchrun(box)
    box.write("tasks", "a\nb\n")
    assert "warning" not in box.run(*TWO, "--each", "tasks", box.write("go.py", RUN_TORCHRUN)).err


@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_watching_a_bare_python_script_is_answered_with_both_commands(box, mode):
    box.write("train.py", "print()").chmod(mode)
    err = " ".join(box.run("watch", "--cpu", "./train.py", expect=2).err.split())
    assert "`launch watch python ./train.py`" in err and "`launch ./train.py`" in err


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["in_process.py"], marks=pytest.mark.torch),
        pytest.param(["-m", "torch.distributed.run", "--standalone", "x.py"], marks=with_torch),
        pytest.param(["-m", "accelerate.commands.launch", "--cpu", "x.py"], marks=with_torch),
        pytest.param(["--no-python", "bash", "-c", "torchrun --standalone x.py; true"], marks=with_torch),
    ],
)
def test_real_launchers_are_recognised(box, words):
    box.write("x.py", "")
    box.write("in_process.py", "from torch.distributed.run import main\nmain(['--standalone', 'x.py'])")
    assert "Write: launch watch --cpu " in only_warning(box.run(*ONE, *words))


SPAWN = """
import os, time, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    while not os.path.exists("release"):
        time.sleep(0.05)

mp.start_processes(work, (os.path.abspath("store" + os.environ["RANK"]),), nprocs=2, start_method="fork")
"""


@pytest.mark.torch
@pytest.mark.parametrize("workers", [ONE, pytest.param(TWO, marks=pytest.mark.exhaustive)])
def test_spawned_children_that_join_are_ranks(box, workers):
    box.write("x.py", SPAWN)
    launch = box.start(*workers, "x.py")
    launch.wait_for("starts its own ranks with mp.spawn")
    box.write("release", "")
    assert "Write: launch watch --cpu python x.py\n" in only_warning(launch.wait(0))


HEALTHY = """
import subprocess, time, torch, torch.distributed as dist, torch.multiprocessing as mp

mp.start_processes(lambda _: time.sleep(1), nprocs=2, start_method="fork")
list(torch.utils.data.DataLoader(range(4), num_workers=2))
dist.init_process_group("gloo")
subprocess.run(["bin/torchrun", "evaluate.py"], check=True)
dist.destroy_process_group()
"""


@pytest.mark.torch
def test_side_work_gets_no_warning(box):
    stand_in_for_torchrun(box, "import time\ntime.sleep(3)")
    assert "launch: warning" not in box.run(*ONE, box.write("x.py", HEALTHY)).err


@pytest.mark.parametrize(
    ("code", "is_told"),
    [
        ("", False),
        pytest.param("accelerate.Accelerator()", True, marks=pytest.mark.torch),
        pytest.param("accelerate.__version__", False, marks=with_torch),
    ],
)
def test_an_unused_accelerate_config_is_told_to_a_job_that_uses_accelerate(box, code, is_told):
    box.write("hf/accelerate/default_config.yaml", FSDP)
    box.write("x.py", code and f"import accelerate\n{code}")
    err = box.run(*ONE, "x.py", env={"HF_HOME": str(box.work / "hf")}).err
    assert ("default config selects FSDP and bf16 precision" in err) == is_told
    assert ("Write: launch watch --cpu accelerate launch x.py\n" in err) == is_told
