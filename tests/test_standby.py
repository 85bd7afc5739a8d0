"""--standby: a restarted worker has done its imports already, and is otherwise like a fresh one."""

import signal

import pytest
from support import need_module, until

TWO = ("--cpu", "--nproc-per-node", 2, "--max-restarts", 1, "--standby", "--verbose")
LIBRARY = """
import os, sys
print("library loads")
RANK, CHOICE = os.environ["RANK"], os.environ.get("CHOICE")
IMPORTED_IN = os.environ["TORCHELASTIC_RESTART_COUNT"]
os.environ["SET_BY_LIBRARY"] = "yes"
"""
SCRIPT = """
import json, os, random, sys, time
os.environ["CHOICE"] = os.environ.get("CHOICE", "") + "mine"
import library, own
count = os.environ["TORCHELASTIC_RESTART_COUNT"]
seen = dict(argv=sys.argv, path=sys.path, env=dict(os.environ), stdin=sys.stdin.read(), number=random.random())
seen |= dict(oom=open("/proc/self/oom_score_adj").read(), fds=len(os.listdir("/proc/self/fd")))
print(json.dumps(dict(seen, library=[library.RANK, library.CHOICE, library.IMPORTED_IN], own=own.VERSION)))
while count == "0" and not (os.path.exists("crash") and library.RANK == "1"):
    time.sleep(0.05)
assert count == "1"
"""
OF_ONE_ATTEMPT = ("MASTER_PORT", "HOROVOD_GLOO_RENDEZVOUS_PORT", "TORCHELASTIC_RESTART_COUNT")


def start(box, *options, library=LIBRARY, script=SCRIPT, folders=("site-packages",)):
    box.write("site-packages/library.py", library)
    box.write("own.py", "VERSION = 1")
    box.write("x.py", script)
    path = ":".join(str(box.work / each) for each in folders)
    return box.start(*TWO, *options, "--env", f"PYTHONPATH={path}", "x.py")


def test_a_restarted_worker_has_its_libraries_loaded_and_is_like_a_fresh_one(box):
    launch = start(box, "--restart-args=--resume")
    launch.wait_for("standby of rank . is ready", 2)
    box.write("own.py", "VERSION = 22")
    box.write("crash", "")
    records = launch.wait(0).records()
    assert launch.out.count("library loads") == 4 and len({each.pop("number") for each in records}) == 4
    for rank in "01":
        fresh, restarted = [each for each in records if each["env"]["RANK"] == rank]
        assert all(fresh["env"].pop(name) != restarted["env"].pop(name) for name in OF_ONE_ATTEMPT)
        assert restarted == fresh | {"argv": ["x.py", "--resume"], "own": 22}
        assert restarted["library"] == [rank, "mine", "0"]  # imported while the first attempt ran


def test_a_sitecustomize_of_the_users_own_does_not_keep_standbys_off(box):
    box.write("mine/sitecustomize.py", "import os; print('hello'); os.environ['CHOICE'] = 'site and '")
    launch = start(box, folders=["site-packages", "mine"])
    launch.wait_for("standby of rank . is ready", 2)
    box.write("crash", "")
    assert [each["library"][1:] for each in launch.wait(0).records()] == [["site and mine", "0"]] * 4


def test_a_library_that_imports_the_jobs_own_code_is_left_to_the_restart(box):
    launch = start(box, library=LIBRARY + "import own")
    launch.wait_for("--standby is not used, since a library imports own")
    box.write("crash", "")
    assert sorted(each["library"][2] for each in launch.wait(0).records()) == ["0", "0", "1", "1"]


def test_a_dead_standby_costs_only_time_and_none_outlives_its_launcher(box):
    def standbys():
        return box.processes(having="LAUNCH_STANDBY")

    launch = start(box)
    launch.wait_for("standby of rank . is ready", 2)
    victim = standbys()[0]
    victim.kill()
    until(lambda: not victim.is_running())
    box.write("crash", "")
    assert sorted(each["library"][2] for each in launch.wait(0).records()) == ["0", "0", "0", "1"]
    (box.work / "crash").unlink()
    launch = start(box)
    launch.wait_for("standby of rank . is ready", 2)
    launch.signal(signal.SIGKILL)
    box.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.repeat
def test_a_standby_that_does_not_take_its_arguments_gives_way_to_a_normal_start(box):
    more_than_a_socket_holds = [f"--env=LARGE{n}={'x' * 100_000}" for n in range(3)]
    launch = start(box, *more_than_a_socket_holds, script=SCRIPT.replace("dict(os.environ)", "None"))
    launch.wait_for("standby of rank . is ready", 2)
    box.processes(having="LAUNCH_STANDBY")[0].suspend()
    box.write("crash", "")
    assert sorted(each["library"][2] for each in launch.wait(0).records()) == ["0", "0", "0", "1"]
    box.assert_nothing_left()


RANK_OF = {
    "transformers": "transformers.TrainingArguments('out', use_cpu=True).process_index",
    "lightning": "lightning.pytorch.utilities.rank_zero_only.rank",
    "deepspeed": "(deepspeed.init_distributed('gloo'), deepspeed.comm.get_rank())[1]",
}
REAL = """
import json, os, sys, time
was_loaded = "{library}" in sys.modules
import {library}, torch, torch.distributed as dist
rank = {rank}
dist.is_initialized() or dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(rank + 1))
print(json.dumps(dict(rank=rank, was_loaded=was_loaded, total=total.item())))
while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    assert not os.path.exists("crash")
    time.sleep(0.05)
dist.destroy_process_group()
"""


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.repeat
@pytest.mark.parametrize("library", RANK_OF)
def test_real_libraries_know_their_rank_after_a_restart(box, library):
    need_module(library)
    launch = box.start(*TWO, box.write("x.py", REAL.format(library=library, rank=RANK_OF[library])))
    launch.wait_for('"total"', 2)
    launch.wait_for("standby of rank . is ready", 2)
    box.write("crash", "")
    restarted = sorted(launch.wait(0).records()[2:], key=lambda each: each["rank"])
    assert [(each["rank"], each["was_loaded"], each["total"]) for each in restarted] == [
        (0, True, 3),
        (1, True, 3),
    ]
