"""--standby: a restarted worker has done its imports already, and is otherwise like a fresh one."""

import random
import signal

import pytest
from support import until
from support.marks import repeat, repeats

OPTIONS = ("--cpu", "--max-restarts", 1, "--standby", "--verbose")
# It is installed under the name of a listed library.
LIBRARY = """
import os, sys
print("library loads")
RANK, CHOICE = os.environ["RANK"], os.environ.get("CHOICE")
IMPORTED_IN = os.environ["TORCHELASTIC_RESTART_COUNT"]
os.environ["SET_BY_LIBRARY"] = "yes"
"""
SCRIPT = """
import builtins, json, os, random, sys, time
os.environ["CHOICE"] = os.environ.get("CHOICE", "") + "mine"
seen = dict(too_early=os.environ.get("SET_BY_LIBRARY"))
import torchmetrics as library
import own
count = os.environ["TORCHELASTIC_RESTART_COUNT"]
sys.stdout.reconfigure(encoding="utf-8")
seen |= dict(argv=sys.argv, path=sys.path, env=dict(os.environ), stdin=sys.stdin.read(), number=random.random())
seen |= dict(oom=open("/proc/self/oom_score_adj").read(), fds=len(os.listdir("/proc/self/fd")))
seen |= dict(orig_argv=sys.orig_argv[1:], cmdline=open("/proc/self/cmdline").read().split("\\0")[1:-1])
seen |= dict(streams=[repr(sys.stdout), repr(sys.stderr.buffer)], importer=str(type(builtins.__import__)))
print(json.dumps(dict(seen, library=[library.RANK, library.CHOICE, library.IMPORTED_IN], own=own.VERSION)))
while count == "0" and not (os.path.exists("crash") and library.RANK == "1"):
    time.sleep(0.05)
assert count == "1"
"""
OF_ONE_ATTEMPT = ("MASTER_PORT", "HOROVOD_GLOO_RENDEZVOUS_PORT", "TORCHELASTIC_RESTART_COUNT")


def start(box, *options, library=LIBRARY, script=SCRIPT, folders=("site-packages",), workers=2):
    box.write("site-packages/torchmetrics/__init__.py", library)
    box.write("own.py", "VERSION = 1")
    box.write("x.py", script)
    path = ":".join(str(box.work / each) for each in folders)
    return box.start(*OPTIONS, "--nproc-per-node", workers, *options, "--env", f"PYTHONPATH={path}", "x.py")


def test_a_restarted_worker_has_its_libraries_loaded_and_is_like_a_fresh_one(box):
    launch = start(box, "--restart-args=--resume")
    launch.wait_for("standby of worker . is ready", 2)
    box.write("own.py", "VERSION = 22")  # it is imported after the library, on which it can have no bearing
    box.write("torchmetrics.log", "")
    box.write("crash", "")
    records = launch.wait(0).records()
    assert launch.out.count("library loads") == 4 and len({each.pop("number") for each in records}) == 4
    command = ["-u", "x.py", "--resume"]
    for rank in "01":
        fresh, restarted = [each for each in records if each["env"]["RANK"] == rank]
        assert all(fresh["env"].pop(name) != restarted["env"].pop(name) for name in OF_ONE_ATTEMPT)
        assert restarted == fresh | {"argv": command[1:], "orig_argv": command, "cmdline": command, "own": 22}
        assert restarted["library"] == [rank, "mine", "0"]  # imported while the first attempt ran


def test_a_sitecustomize_of_the_users_own_does_not_keep_standbys_off(box):
    box.write("mine/sitecustomize.py", "import os; print('hello'); os.environ['CHOICE'] = 'site and '")
    launch = start(box, folders=["site-packages", "mine"])
    launch.wait_for("standby of worker . is ready", 2)
    box.write("crash", "")
    assert [each["library"][1:] for each in launch.wait(0).records()] == [["site and mine", "0"]] * 4


def test_a_library_that_imports_the_jobs_own_code_is_left_to_the_restart(box):
    launch = start(box, library=LIBRARY + "import own")
    launch.wait_for("--standby is not used, since a library imports own")
    box.write("crash", "")
    assert sorted(each["library"][2] for each in launch.wait(0).records()) == ["0", "0", "1", "1"]


BEGINNING = """
import json, os, sys, time
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
open("beginnings", "a").write("x")
"""
END = """
print(json.dumps(dict(result=result, is_warm=torchmetrics.IMPORTED_IN != os.environ["TORCHELASTIC_RESTART_COUNT"])))
while not is_restart:
    assert not os.path.exists("crash")
    time.sleep(0.05)
"""
IMPORT = "import torchmetrics\n"
CHOICE = IMPORT + "result = torchmetrics.CHOICE"
WITH_A_PART = LIBRARY + "def use():\n    import torchmetrics.part\n    return part.SETTING\n"
PART = "import os; SETTING = [os.environ.get('SETTING'), os.environ['TORCHELASTIC_RESTART_COUNT']]"


def restart(box, middle, before=None, after=None, library=LIBRARY):
    """The restarted worker's result, and whether it had a standby's library. `after` is written between attempts."""
    for name, text in (before or {}).items():
        box.write(name, text)
    launch = start(box, script=BEGINNING + middle + END, library=library, workers=1)
    launch.wait_for("standby of worker . is ready")
    for name, text in (after or {}).items():
        box.write(name, text)
    box.write("crash", "")
    record = launch.wait(0).records()[-1]
    return record["result"], record["is_warm"]


def test_an_installed_module_that_is_not_listed_runs_only_in_the_worker(box):
    logs = "import os; open('log', 'a').write(os.environ['TORCHELASTIC_RESTART_COUNT'])\n" + IMPORT
    middle = "import team\n" + IMPORT + "result = open('log').read()"
    assert restart(box, middle, {"site-packages/team.py": logs}) == ("01", True)


SETS = "import os; os.environ['CHOICE'] = '{}'\n"
EDITS = {
    "package": (CHOICE, {}, {"site-packages/torchmetrics/__init__.py": LIBRARY + "CHOICE = 'new'"}),
    "script": (SETS.format("old") + CHOICE, {}, {"x.py": BEGINNING + SETS.format("new") + CHOICE + END}),
    "own module": (
        "import setup\n" + CHOICE,
        {"setup.py": SETS.format("old")},
        {"setup.py": SETS.format("new")},
    ),
    "own copy of the library": (CHOICE, {}, {"torchmetrics.py": LIBRARY + "CHOICE = 'new'"}),
    "optional package": (CHOICE, {}, {"site-packages/extra.py": "CHOICE = 'new'"}),
}


@pytest.mark.parametrize("edit", repeats(EDITS, except_for=["package", "script"]))
def test_a_standby_is_discarded_before_the_script_begins_if_a_file_has_changed(box, edit):
    library = LIBRARY + "try:\n    from extra import CHOICE\nexcept ImportError:\n    pass\n"
    assert restart(box, *EDITS[edit], library=library) == ("new", False)
    assert (box.work / "beginnings").read_text() == "xx"


DECISIONS = {
    "config": ("os.environ['CHOICE'] = open('config').read()\n", {"config": "old"}, {"config": "new"}),
    "only at a restart": ("if is_restart:\n    os.environ['CHOICE'] = 'new'\n", {}, {}),
    "path": (
        "if is_restart:\n    sys.path.insert(0, 'other')\n",
        {"other/torchmetrics.py": LIBRARY + "CHOICE = 'new'"},
        {},
    ),
    "earlier import": (
        "if is_restart:\n    os.environ['CHOICE'] = 'new'\n    import torchmetrics\n" + SETS.format("old"),
        {},
        {},
    ),
}


@pytest.mark.parametrize("decision", repeats(DECISIONS, except_for=["config"]))
def test_a_worker_starts_afresh_if_the_script_prepares_an_import_otherwise(box, decision):
    lines, before, after = DECISIONS[decision]
    assert restart(box, lines + CHOICE, before, after) == ("new", False)


@pytest.mark.repeat
def test_variables_that_come_out_the_same_or_are_set_after_the_import_keep_the_standby(box):
    middle = "import setup, torchmetrics\nos.environ['CHOICE'] = str(time.time())\n" + CHOICE
    assert restart(box, middle, {"setup.py": SETS.format("same")}) == ("same", True)


@pytest.mark.parametrize(
    "line", ["random.seed(1)", pytest.param("random.random()", marks=pytest.mark.repeat)]
)
def test_an_import_that_draws_a_number_is_done_again_only_for_a_script_that_has_set_the_seed(box, line):
    library = LIBRARY + "import random; CHOICE = random.random()"
    number, is_warm = restart(box, f"import random; {line}\n{CHOICE}", library=library)
    is_seeded = "seed" in line
    assert (number == random.Random(1).random(), is_warm) == (is_seeded, not is_seeded)


SKIPS = {
    "if": "if not is_restart:\n    import lightning\n",
    "own module": "if not is_restart:\n    import fresh\n",
    "installed module": "import team\nteam.prepare(is_restart)\n",
    "return": "def patch():\n    if is_restart:\n        return\n    import lightning\npatch()\n",
    "by name": "__import__(['lightning', 'json'][is_restart])\n",
    "own module by name": "__import__(['fresh', 'json'][is_restart])\n",
    "chosen function": "def patch():\n    import lightning\nchoices = [patch, int]\nchoices[is_restart]()\n",
    "after gevent": "import gevent.monkey\nimport fresh\n",
}


@pytest.mark.parametrize("skip", repeats(SKIPS, except_for=["if"]))
def test_an_import_that_the_script_may_skip_is_not_done_in_advance(box, skip):
    files = {
        "site-packages/lightning.py": "import torchmetrics; torchmetrics.CHOICE = 'patched'",
        "site-packages/team.py": "def prepare(resumes):\n    if not resumes:\n        import lightning",
        "fresh.py": "import lightning",
    }
    middle = IMPORT + "result = torchmetrics.CHOICE\n" + SKIPS[skip]
    assert restart(box, middle, files) == (None, True)


@pytest.mark.repeat
def test_an_import_inside_main_is_done_in_advance(box):
    middle = "def main():\n    global torchmetrics\n    import torchmetrics\n"
    assert restart(box, middle + "if __name__ == '__main__':\n    result = main()") == (None, True)


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ("os.environ['OTHER'] = str(time.time())", ([None, "0"], True)),
        repeat("os.environ['SETTING'] = 'always'", (["always", "1"], True)),
        repeat("if is_restart: os.environ['SETTING'] = 'now'", (["now", "1"], False)),
    ],
)
def test_a_part_that_a_library_loads_on_first_use_has_the_scripts_variables(box, between, expected):
    middle = f"{IMPORT}{between}\nresult = torchmetrics.use()"
    files = {"site-packages/torchmetrics/part.py": PART}
    assert restart(box, middle, files, library=WITH_A_PART) == expected


@pytest.mark.repeat
def test_a_worker_that_has_joined_its_group_is_warned_and_not_started_again(box):
    joins = "import horovod.common.basics\nif is_restart: os.environ['SETTING'] = 'now'\n"
    box.write("site-packages/horovod/common/basics.py", "")
    box.write("site-packages/horovod/__init__.py", "")
    box.write("site-packages/torchmetrics/part.py", PART)
    script = f"{BEGINNING}{IMPORT}{joins}result = torchmetrics.use(){END}"
    launch = start(box, script=script, library=WITH_A_PART, workers=1)
    launch.wait_for("standby of worker . is ready")
    box.write("crash", "")
    assert "warning: the variable SETTING has changed" in launch.wait(0).err
    assert (box.work / "beginnings").read_text() == "xx"


USES_CUDA = """
import os, torch._C, torch.after
torch._C._cuda_init()
CHOICE = os.environ["CHOICE"]
"""


@pytest.mark.repeat
def test_an_import_that_waited_before_cuda_goes_on_with_the_scripts_variables(box):
    for name, text in {
        "__init__": "",
        "after": "",
        "_C": "def _cuda_init(): open('cuda', 'a').write('x')",
    }.items():
        box.write(f"site-packages/torch/{name}.py", text)
    launch = start(
        box, script=BEGINNING + SETS.format("mine") + CHOICE + END, library=LIBRARY + USES_CUDA, workers=1
    )
    launch.wait_for("stops before the GPU")
    assert (box.work / "cuda").read_text() == "x"
    box.write("crash", "")
    assert launch.wait(0).records()[-1] == {"result": "mine", "is_warm": True}


@pytest.mark.repeat
def test_each_of_several_restarts_has_a_standby(box):
    script = (
        BEGINNING
        + CHOICE
        + END.replace("not is_restart", "(n := os.environ['TORCHELASTIC_RESTART_COUNT']) != '2'")
    )
    launch = start(box, "--max-restarts", 2, script=script.replace('"crash"', '"crash" + n'), workers=1)
    for attempt in range(2):
        launch.wait_for("standby of worker . is ready", attempt + 1)
        box.write(f"crash{attempt}", "")
    assert [each["is_warm"] for each in launch.wait(0).records()] == [False, True, True]


def test_a_dead_standby_costs_only_time_and_none_outlives_its_launcher(box):
    def standbys():
        return box.processes(having="LAUNCH_STANDBY")

    launch = start(box)
    launch.wait_for("standby of worker . is ready", 2)
    victim = standbys()[0]
    victim.kill()
    until(lambda: not victim.is_running())
    box.write("crash", "")
    assert sorted(each["library"][2] for each in launch.wait(0).records()) == ["0", "0", "0", "1"]
    (box.work / "crash").unlink()
    launch = start(box)
    launch.wait_for("standby of worker . is ready", 2)
    launch.signal(signal.SIGKILL)
    box.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.repeat
def test_a_standby_that_does_not_take_its_arguments_gives_way_to_a_normal_start(box):
    more_than_a_socket_holds = [f"--env=LARGE{n}={'x' * 100_000}" for n in range(3)]
    launch = start(box, *more_than_a_socket_holds, script=SCRIPT.replace("dict(os.environ)", "None"))
    launch.wait_for("standby of worker . is ready", 2)
    box.processes(having="LAUNCH_STANDBY")[0].suspend()
    box.write("crash", "")
    assert sorted(each["library"][2] for each in launch.wait(0).records()) == ["0", "0", "0", "1"]
    box.assert_nothing_left()


LEAVES_A_FILE_OPEN = """
class Noisy:
    def __del__(self, write=os.write):
        write(1, b"finalised\\n")
noisy, results = Noisy(), open("results", "w")
results.write("loss 0.5")
"""


def test_a_restarted_worker_flushes_what_the_script_leaves_open(box):
    launch = start(box, script=BEGINNING + CHOICE + END + LEAVES_A_FILE_OPEN, workers=1)
    launch.wait_for("standby of worker . is ready")
    box.write("crash", "")
    assert '"is_warm": true' in launch.wait(0).out
    assert (box.work / "results").read_text() == "loss 0.5" and "finalised" in launch.out


@pytest.mark.parametrize(("name", "is_warm"), [("WANDB_NAME", True), repeat("OMP_PLACES", False)])
def test_a_new_value_costs_the_standby_only_if_an_import_may_read_it(box, name, is_warm):
    assert restart(box, f"os.environ['{name}'] = str(time.time())\n{CHOICE}") == (None, is_warm)
    assert (box.work / "beginnings").read_text() == ("xx" if is_warm else "xxx")


KEEPS_ITS_SURROUNDINGS = """
import os, sys
SEEN = [os.getcwd(), sys.stderr is sys.__stderr__, len(os.sched_getaffinity(0))]
"""
SURROUNDINGS = {
    "stream": "sys.stderr = open('log', 'w')",
    "folder": "os.chdir('site-packages')",
    "affinity": "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])",
}


@pytest.mark.parametrize("only_at_the_restart", [False, repeat(True)])
@pytest.mark.parametrize("change", repeats(SURROUNDINGS, except_for=["stream"]))
def test_an_import_has_the_surroundings_that_the_script_gave_it(box, change, only_at_the_restart):
    middle = (
        f"{IMPORT}home = os.getcwd()\n"
        f"if is_restart or not {only_at_the_restart}: {SURROUNDINGS[change]}\n"
        f"import lightning\n{KEEPS_ITS_SURROUNDINGS}"
        "os.chdir(home)\nsys.stderr = sys.__stderr__\n"
        "import accelerate\nresult = lightning.SEEN == SEEN"
    )
    files = {
        "site-packages/lightning.py": KEEPS_ITS_SURROUNDINGS,
        "site-packages/accelerate.py": "import lightning",
    }
    result, is_warm = restart(box, middle, files)
    assert result
    if not only_at_the_restart:
        assert is_warm and (box.work / "beginnings").read_text() == "xx"
