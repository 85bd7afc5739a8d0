"""--share and `launch fetch`, between hosts that share no disk."""

import os
import random
import signal

import pytest
from support import until
from support.cluster import reset_connections

from launcher.supervisor.files.destination import Destination, Obstacle
from launcher.supervisor.files.remote import Piece
from launcher.supervisor.files.sharing import to_send

APART = ("--cpu", "--workdir", "/run/job")


@pytest.fixture
def apart(cluster):
    """Each host has a /run of its own."""
    for machine in cluster.nodes:
        machine.sh("mkdir /run/job")
    return cluster


def entry(name, size=1, mtime=1, link=None):
    return {"path": name, "name": name, "size": size, "mtime_ns": mtime, "mode": 0o644, "link": link}


def test_a_newer_file_is_kept_only_against_the_launchers_copy():
    ours = [entry(name, mtime=5) for name in ("same", "older", "newer", "absent")]
    theirs = [entry("same", mtime=5), entry("older", mtime=4), entry("newer", mtime=6), entry("own")]
    assert [each["name"] for each in to_send(ours, theirs, keep_newer=True)] == ["older", "absent"]
    assert [each["name"] for each in to_send(ours, theirs, keep_newer=False)] == ["older", "newer", "absent"]


RESUMES = """
import os, sys, time
rank, count = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
print(count, open("out/latest/model").read(), sorted(os.listdir("out")))
if count == "0":
    os.mkdir(f"out/by{rank}")
    open(f"out/by{rank}/model", "w").write("second")
    while not os.path.exists(sys.argv[1] + "/ready") and rank == "0":
        time.sleep(0.05)
    if rank == "0":
        os.remove("out/latest"), os.symlink("by0", "out/latest"), sys.exit(1)
    open(sys.argv[1] + "/ready", "w")
"""


def test_each_attempt_finds_rank_0s_files_and_keeps_its_own(box, apart):
    apart["node1"].sh(
        "cd /run/job; mkdir -p out/1; printf first >out/1/model; ln -s 1 out/latest; : >out/1/empty"
    )
    apart["node2"].sh("cd /run/job; mkdir -p out/1; printf stale >out/1/model")
    options = [*box.hosts("node1", "node2"), *APART, "--share", "out", "--max-restarts", 1]
    out = box.run(*options, box.write("x.py", RESUMES), box.work).out
    assert sorted(out.splitlines()) == [
        "[0] 0 first ['1', 'latest']",
        "[0] 1 second ['1', 'by0', 'latest']",
        "[1] 0 first ['1', 'latest']",
        "[1] 1 second ['1', 'by0', 'by1', 'latest']",
    ]
    apart["node2"].sh("mount -t tmpfs -o size=1m none /run/job")
    apart["node1"].sh("head -c 3M /dev/zero >/run/job/out/large")
    launch = box.run(*options, box.work / "x.py", expect=2)
    assert "node2" in launch.err and "No space left" in launch.err and not launch.out
    box.assert_nothing_left()
    assert apart["node2"].sh("find /run/job ! -type d") == ""


HANGS_WHILE_SAVING = """
import os, sys, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    sys.exit(print("resumed from", open("out/a").read(), open("out/b").read()))
if os.environ["RANK"] == "0":
    os.mkdir("out"), open("out/a", "w").write("whole"), open("out/b", "w").write("whole")
    while not os.path.exists(sys.argv[1] + "/go"):
        time.sleep(0.05)
    half = open("out/b", "w", buffering=1)
    half.write("half\\n"), open("out/a", "w").write("next"), print("hanging")
time.sleep(600)
"""


@pytest.mark.slow
def test_a_spare_gets_the_last_whole_checkpoint_and_not_a_half_written_one(box, make_cluster):
    cluster = make_cluster(3)
    for machine in cluster.nodes:
        machine.sh("mkdir /run/job")
    options = [*box.hosts("node1", "node2", "node3 spare"), *APART, "--share", "out", "--max-restarts", 1]
    script = box.write("x.py", HANGS_WHILE_SAVING)
    launch = box.start(*options, "--peer-timeout", 2, "--grace", 1, "--verbose", script, box.work)
    until((launch.folder / "launch-share/index.json").exists)
    box.write("go", "")
    launch.wait_for("out is being written")
    cluster.cut("node1")
    cluster["node1"].power_off()
    assert launch.wait(0).out.count("resumed from whole whole") == 2


WRITES = """
import os
rank = os.environ["RANK"]
os.makedirs("out/deep")
for name in ("out/model", f"out/deep/log {rank}"):
    open(name, "w").write("by " + rank)
os.symlink("model", "out/last"), os.symlink("/etc/passwd", "out/far")
"""


def test_fetching_brings_what_the_job_wrote_and_overwrites_nothing(box, apart):
    box.write("x.py", WRITES)
    run = box.run(*box.hosts("node1", "node2"), "--cpu", "--sync", "--sync-dir", "/run/job", "x.py").run_id
    box.write("x.py", "edited since")
    box.write("out/deep/log 1", "mine")
    err = box.run("fetch", expect=1).err
    assert "yours differs: out/deep/log 1" in err and "out/far was not fetched: it is a link" in err
    assert "node2 has another out/model" in err and "fetched 3 files" in err
    texts = {name: (box.work / name).read_text() for name in ("out/last", "out/deep/log 0", "out/deep/log 1")}
    assert (
        list(texts.values()) == ["by 0", "by 0", "mine"] and (box.work / "x.py").read_text() == "edited since"
    )
    assert "fetched 1 file (1 KiB)" in box.run("fetch", run, "out/deep/log*", "--force").err
    assert (box.work / "out/deep/log 1").read_text() == "by 1"
    box.run("fetch", "--host", "node2", "out/model", "--to", "second")
    assert (box.work / "second/out/model").read_text() == "by 1"
    assert "no host has absent" in box.run("fetch", "absent", expect=1).err
    assert "there is no run" in box.run("fetch", "0123456789", expect=2).err


@pytest.mark.slow
def test_a_broken_transfer_is_resumed(box, apart):
    content = random.Random(0).randbytes(12 << 20)
    box.write("source", content)
    box.run(*box.hosts("node1"), *APART, "--no-python", "cp", box.work / "source", "model")
    apart["node1"].sh("tc qdisc add dev eth0 root tbf rate 12mbit burst 64k latency 200ms")

    def arrived():
        return sum(path.stat().st_size for path in box.work.glob(".launch-part-*"))

    def sent():
        return int(apart["node1"].sh("cat /sys/class/net/eth0/statistics/tx_bytes"))

    first = box.start("fetch", "model")
    until(lambda: arrived() > 2 << 20)
    reset_connections(apart)
    until(lambda: arrived() > 8 << 20)
    first.signal(signal.SIGINT)
    first.wait(130)
    assert not (box.work / "model").exists()
    before = sent()
    box.run("fetch", "model")
    assert (box.work / "model").read_bytes() == content and not arrived() and sent() - before < 7 << 20


def test_what_was_shared_can_be_fetched_when_its_host_is_gone(box, apart):
    script = box.write("x.py", "import time\nopen('model', 'w').write('kept')\ntime.sleep(600)")
    launch = box.start(*box.hosts("node1"), *APART, "--share", "model", script)
    until((launch.folder / "launch-share/index.json").exists)
    box.run("stop")
    apart.firewall("node1", "tcp dport 22 reject with tcp reset")
    assert "node1" in box.run("fetch", expect=69).err and (box.work / "model").read_text() == "kept"


@pytest.mark.parametrize("name", ["../out", "/tmp/out", "a/../../out", "", ".", "a//b", "door/out", "a\0b"])
def test_no_name_leads_out_of_the_target(tmp_path, name):
    target = tmp_path / "target"
    target.mkdir()
    os.symlink(tmp_path, target / "door")
    destination = Destination(str(target), overwrite=True)
    for attempt in (
        lambda: destination.start_of(entry(name)),
        lambda: destination.write(Piece(entry(name), 0, b"x")),
    ):
        with pytest.raises(Obstacle):
            attempt()
    assert os.listdir(tmp_path) == ["target"] and os.listdir(target) == ["door"]


def test_a_link_is_replaced_and_never_written_through(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "target").mkdir()
    os.symlink("../precious", tmp_path / "target/model")
    Destination(str(tmp_path / "target"), overwrite=True).write(Piece(entry("model"), 0, b"x"))
    assert (tmp_path / "precious").read_text() == "mine" and (tmp_path / "target/model").read_text() == "x"
