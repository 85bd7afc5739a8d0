"""--sync, to hosts that cannot see the launcher's folder."""

import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from launcher.errors import Refused
from launcher.transfer import selection

# Runs its arguments as shell code, one after another, in the copy.
SHELL = ["--cpu", "--sync", "--no-python", "sh", "-ec"]


def folder_of(launch):
    return Path(re.search(r"the job's files are on .* in\n  (.*)", launch.err)[1])


def sync(box, code, *options):
    return box.run(*options, *SHELL, code)


@pytest.fixture
def hidden(box, cluster):
    """The hosts see an empty folder in place of the launcher's, and each has a disk of its own for copies."""
    (box.home / ".local").mkdir()
    for node in cluster.nodes:
        node.sh(f"mount -t tmpfs none {box.work}; mount -t tmpfs -o size=16m none {box.home}/.local")
    return cluster


def test_a_job_runs_resumes_and_gets_only_what_changed(box, hidden):
    code = "import os, pkg.value\nopen('ckpt', 'a').write('x')\nprint(pkg.value.N, open('ckpt').read(), os.getcwd())"
    script = box.write("train.py", code)
    box.write("pkg/value.py", "N = 1")
    box.write("blob", random.Random(0).randbytes(5_000_000))
    box.write(".gitignore", "data/\n")
    box.write("data/big", "")
    options = [*box.hosts("node1", "node2"), "--cpu"]
    assert "no script" in box.run(*options, "train.py", expect=2).err

    first = box.run(*options, "--sync", script)
    copy = folder_of(first)
    assert first.out.count(f"1 x {copy}\n") == 2 and "left out by .gitignore: data/" in first.err
    assert "sent 5 files (5 MiB) to node1, node2" in first.err and str(copy) in box.run("report").out
    assert hidden["node2"].sh(f"stat -c %a {copy.parent}; cd {copy}; ls; cksum blob").split() == [
        *"700 blob ckpt hosts pkg train.py".split(),  # noqa: SIM905
        *subprocess.check_output(["cksum", "blob"], cwd=box.work, text=True).split(),
    ]
    box.write("pkg/value.py", "N = 2")
    second = box.run(*options, "--sync", "train.py")
    assert second.out.count(f"2 xx {copy}\n") == 2 and "sent 1 file (1 KiB) to node1, node2" in second.err
    assert "node1, node2 needed nothing" in box.run(*options, "--sync", "train.py").err
    box.assert_nothing_left()


def test_a_running_jobs_code_stays_and_its_files_are_found_later(box, hidden):
    box.write("code", "old")
    box.write("gone", "")
    options, node = box.hosts("node1"), hidden["node1"]
    steps = "echo 1 >early; echo 1 >ckpt; echo up $PWD; until [ -e go ]; do sleep 0.05; done;"
    running = box.start(*options, *SHELL, steps + "cat code gone; echo 2 >new; mv new ckpt; echo late >late")
    old_copy = running.wait_for(r"up (\S+)")[1]

    box.write("code", "new")
    (box.work / "gone").unlink()
    beside = sync(box, "cat code early; test ! -e gone; rm early; echo mine >own", *options)
    assert beside.out == "new1\n" and "sent 1 file" in beside.err and str(folder_of(beside)) != old_copy
    node.sh(f"touch {old_copy}/go")
    assert running.wait(0).out.endswith("\nold")
    after = sync(box, "cat ckpt late own; test ! -e early", *options)
    assert after.out == "2\nlate\nmine\n" and "warning" not in after.err
    assert node.sh(f"cat {old_copy}/early") == "1\n"


def start_beside(box, steps):
    """A job that does its steps once `go` exists, after which the code changes. Returns it and its folder."""
    box.write("code", "old")
    running = box.start(*SHELL, f"echo 1 >out; echo up $PWD; until [ -e go ]; do sleep 0.05; done; {steps}")
    folder = Path(running.wait_for(r"up (\S+)")[1])
    box.write("code", "new")
    return running, folder


def test_a_synced_checkpoint_that_an_older_job_rewrites_is_not_served_stale(box):
    box.write("ckpt", "synced\n")
    running, old_copy = start_beside(box, "echo trained >ckpt")
    assert sync(box, "cat ckpt").out == "synced\n"
    (old_copy / "go").touch()
    running.wait(0)
    after = sync(box, "cat ckpt")
    assert after.out == "trained\n" and "an earlier job's version of ckpt" in after.err
    box.write("ckpt", "replaced by the user\n")
    assert sync(box, "cat ckpt").out == "replaced by the user\n"


def test_jobs_in_two_copies_cannot_overwrite_each_others_outputs(box):
    running, old_copy = start_beside(box, "cat out")
    assert sync(box, "cat out; echo 2 >out; cat out").out == "1\n2\n"
    (old_copy / "go").touch()
    assert running.wait(0).out.endswith("\n1\n")


def prune(box, *options):
    return box.run("prune", "--copies", "--older-than", 0, *options).out


def test_only_copies_that_hold_nothing_of_their_own_are_pruned_unasked(box):
    running, old_copy = start_beside(box, "echo late >late")
    new_copy = folder_of(sync(box, "true"))
    assert f":{old_copy} " not in prune(box, "--force", "--dry-run") and new_copy.exists()
    (old_copy / "go").touch()
    running.wait(0)
    assert "removed 0 old copies\nkept 2" in prune(box)  # nothing has passed `late` on yet
    assert sync(box, "cat late").out == "late\n"
    assert box.run("prune", "--copies").out == "removed 0 old copies\n"
    assert "removed 1 old copy" in prune(box) and not old_copy.exists()
    assert sync(box, "cat late out").out == "late\n1\n"
    assert "removed 1 old copy" in prune(box, "--force") and not new_copy.exists()
    assert sync(box, "cat code; test ! -e late").out == "new"


def test_the_result_of_an_overlapping_run_stays_until_it_is_forced_out(box):
    running, old_copy = start_beside(box, "echo first >result")
    beside = box.start(*SHELL, "echo up; until [ -e go ]; do sleep 0.05; done; echo second >result")
    beside.wait_for("up\n")
    for launch, copy in ((running, old_copy), (beside, old_copy.with_name("2"))):
        (copy / "go").touch()
        launch.wait(0)
    after = sync(box, "cat result")
    assert after.out == "second\n" and f"{old_copy}/result" in after.err
    assert f":{old_copy} " in prune(box).partition("kept")[2]
    box.run("fetch", running.run_id, "result")
    assert (box.work / "result").read_text() == "first\n"
    prune(box, "--force")
    assert not old_copy.exists()


def test_a_live_run_has_its_copy_to_itself_even_with_the_same_code(box):
    running, old_copy = start_beside(box, "cat out")
    box.write("code", "old")
    assert folder_of(sync(box, "echo 2 >out")) != old_copy
    (old_copy / "go").touch()
    assert running.wait(0).out.endswith("\n1\n")


def test_a_new_copy_gets_no_half_written_file_and_no_link_into_the_running_jobs(box):
    steps = (
        "mkdir step; ln -s $PWD/step latest; exec 3>half; echo up $PWD; until [ -e go ]; do sleep 0.05; done"
    )
    running = box.start(*SHELL, steps)
    old_copy = Path(running.wait_for(r"up (\S+)")[1])
    sync(box, "test ! -e half; echo mine >latest/model")
    assert not os.listdir(old_copy / "step")
    (old_copy / "go").touch()
    running.wait(0)


@pytest.mark.slow
def test_a_spare_lands_in_its_own_runs_copy(box, make_cluster):
    cluster = make_cluster(3)
    steps = (
        "if [ $TORCHELASTIC_RESTART_COUNT = 1 ]; then cat ckpt; else echo first >ckpt; echo up; sleep 600; fi"
    )
    options = ["--max-restarts", 1, "--peer-timeout", 2, "--grace", 1]
    first = box.start(*box.hosts("node1", "node2", "node3 spare"), *options, *SHELL, steps)
    first.wait_for("up\n", 2)
    sync(box, "echo second >ckpt", *box.hosts("node2"))
    cluster.cut("node1")
    cluster["node1"].power_off()
    assert first.wait(0).out.count("] first\n") == 2


def test_each_copy_has_an_environment_of_its_own_and_a_relative_python_means_that(box):
    setup = f"test -d .venv || {sys.executable} -m venv --without-pip .venv; . .venv/bin/activate"
    script = box.write("x.py", "import os, sys\nprint(sys.prefix, os.environ['PATH'].split(':')[0])")
    running = box.start("--setup", setup, *SHELL, "echo up; sleep 600")
    running.wait_for("up\n")
    beside = box.run("--cpu", "--sync", "--setup", setup, script)
    box.run("stop", running.run_id)
    venv = folder_of(beside) / ".venv"
    assert beside.out == f"{venv} {venv}/bin\n"
    assert box.run("--cpu", "--sync", "--python", ".venv/bin/python", script).out == beside.out


def test_imports_by_pythonpath_and_from_the_api_find_the_copy(box, hidden):
    box.write("src/helper.py", "def where(): return __file__")
    box.write("x.py", "import helper; print(helper.where())")
    env = {"PYTHONPATH": str(box.work / "src")}
    launch = box.run(*box.hosts("node1"), "--cpu", "--sync", "x.py", env=env)
    assert launch.out == f"{folder_of(launch)}/src/helper.py\n"
    call = f"launcher.run(helper.where, 'hosts', cpu=True, sync=True, ssh_config='{hidden.ssh_config}')"
    caller = box.write("src/caller.py", f"import helper, launcher; print(*{call})")
    assert box.spawn([sys.executable, caller]).wait(0).out == launch.out


def test_a_full_disk_is_a_refusal_that_changes_nothing(box, hidden):
    box.write("code", "old")
    options = box.hosts("node1")
    copy = folder_of(sync(box, "true", *options))
    box.write("code", "new")
    box.write("zeros", bytes(40 << 20))
    refusal = box.run(*options, *SHELL, "true", expect=2).err
    assert "No space left" in refusal and "--sync-dir" in refusal
    assert hidden["node1"].sh(f"cat {copy}/code") == "old"
    assert sync(box, "cat code", *options, "--sync-dir", "~/other disk").out == "new"


def test_hosts_that_share_a_home_share_a_copy_and_setup_runs_in_it(box, cluster):
    box.write("env.sh", "export WHERE=$PWD")
    launch = sync(box, "echo $WHERE", *box.hosts("node1", "node2", "localhost"), "--setup", ". ./env.sh")
    assert launch.out.count(f"] {folder_of(launch)}\n") == 3
    assert re.search(r"sent 2 files \(1 KiB\) to \w+\n.*, \w+ needed nothing", launch.err)


def test_what_a_job_wrote_is_never_lost(box):
    for name in ("edited", "both", "dropped", "folder/code"):
        box.write(name, "ours")
    sync(box, "for name in edited both dropped folder/out clash same; do echo theirs >$name; done")
    for name in ("both", "clash"):
        box.write(name, "newer")
    box.write("same", "theirs\n")
    subprocess.run(["rm", "-r", "dropped", "folder"], cwd=box.work, check=True)
    launch = sync(box, "cat edited dropped folder/* both clash")
    assert launch.out == "theirs\n" * 3 + "newer" * 2 and "an earlier job's version of edited" in launch.err
    attic = Path(re.search(r"both, clash was in the way, and was moved to\n  (.*)", launch.err)[1])
    assert [(attic / name).read_text() for name in ("both", "clash")] == ["theirs\n"] * 2
    (box.work / "same").unlink()
    assert sync(box, "cat same").out == "theirs\n"


def test_links_are_copied_as_links_and_never_followed(box):
    outside = box.root / "outside"
    outside.mkdir()
    for name in ("a", "b"):
        (outside / name).write_text("precious")
        box.write(f"folder/{name}", "code")
    box.write("file", "code")
    (box.work / "data").symlink_to(outside)
    first = sync(box, f"test -L data; rm -r folder file; ln -s {outside} folder; ln -s {outside}/a file")
    assert "copied as links, without their targets: data" in first.err

    (box.work / "folder/b").unlink()
    (box.work / "data").unlink()
    for name in ("folder/a", "folder/c", "file", "data/a"):
        box.write(name, "new")
    assert sync(box, "cat folder/* file data/*").out == "new" * 4
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"a": "precious", "b": "precious"}


def test_odd_names_modes_and_changes_of_kind(box):
    for name in ("-a b'\n$(x)", os.fsdecode(b"caf\xe9"), "turns/inner", "becomes", "empty"):
        box.write(name, "x" * (name != "empty"))
    box.write("run", "#!/bin/sh\nls -A | wc -l").chmod(0o755)
    (box.work / "checkpoints").mkdir()
    copy = folder_of(box.run("--cpu", "--sync", "--no-python", "./run"))
    assert sorted(os.listdir(copy)) == sorted(os.listdir(box.work))
    subprocess.run(["rm", "-r", "turns", "becomes"], cwd=box.work, check=True)
    box.write("turns", "file")
    box.write("becomes/inner", "folder")
    launch = sync(box, "cat turns becomes/inner")
    assert launch.out == "filefolder" and "warning" not in launch.err


def test_the_selection_agrees_with_git(box):
    names = "a.py a.pt keep.pt sub/b.pt sub/c.log sub/deep/d.log build/x sub/build/y logs/keep top sub/top"
    for name in names.split():
        box.write(f"project/{name}", "")
    box.write(".gitignore", "\ufeff*.pt\r\n!keep.pt\r\nbuild/\r\n!\r\n")
    box.write("project/.gitignore", "/top\nlogs/\n!logs/keep\n")
    box.write("project/sub/.gitignore", "*.log\n!deep/d.log\n!b.pt\n")
    git = ["git", "-C", box.work / "project"]
    subprocess.run(["git", "init", "-q", box.work], check=True, env=box.env)
    listed = subprocess.check_output([*git, "ls-files", "-co", "--exclude-standard"], text=True, env=box.env)
    assert sorted(selection.select(str(box.work / "project"), [], []).file_sizes) == sorted(listed.split())


def test_includes_environments_and_limits(box):
    for name in ("data/a.csv", "data/b.bin", "data/more/c.csv", "weights/w", "env/pyvenv.cfg", ".git/HEAD"):
        box.write(name, "")
    box.write(".gitignore", "data\nweights\n")
    found = selection.select(str(box.work), ["data/**/*.csv", "./weights/"], [])
    assert list(found.file_sizes) == [".gitignore", "data/a.csv", "data/more/c.csv", "weights/w"]
    assert (found.ignored, found.environments) == (["data/b.bin"], ["env/"])
    os.truncate(box.write("sets/huge", ""), selection.MOST_BYTES + 1)
    for includes, words in [(["absent"], "matches nothing"), (["../x"], "not inside"), ([], "is in sets/")]:
        with pytest.raises(Refused, match=words):
            selection.select(str(box.work), includes, [])


def test_refusals_and_a_dry_run_copy_nothing(box):
    box.write(".gitignore", "scratch/")
    box.write("scratch/x.py", "")
    for options, words in [
        (["--sync"], "Add --sync-include scratch/"),
        (["--sync", "--workdir", "/"], "cannot be used with --workdir"),
        (["--sync", *box.hosts("localhost workdir=/")], "has workdir="),
        (["--sync-include", "scratch"], "does nothing without --sync"),
    ]:
        assert words in box.run(*options, "scratch/x.py", expect=2).err
    assert "your whole home" in box.run("--sync", "x.py", cwd=box.home, expect=2).err
    assert "left out by .gitignore: scratch/" in box.run("--sync", "--cpu", "--dry-run").err
    assert not (box.home / ".local").exists()
