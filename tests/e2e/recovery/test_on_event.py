"""--on-event, and the warnings about memory and disks."""

import http.server
import json
import re
import shlex
import signal
import threading

import pytest
from support import ROOT, need_programs, until

RECORDING = ("--cpu", "--on-event", "cat >>events")


def events(box):
    path = box.work / "events"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def documented_command(word):
    (line,) = re.findall(rf"(?m)^launch --on-event .*{word}.*", (ROOT / "docs/unattended.md").read_text())
    return shlex.split(line)[2]


def test_restarts_and_the_end_are_told_and_a_workers_text_stays_text(box):
    text = "$(touch harm) `touch harm`'; touch harm; '\\\"\x1b[2J"
    box.write("x.py", f"import os\nraise ValueError({text!r} + os.environ['TORCHELASTIC_RESTART_COUNT'])")
    launch = box.run(*RECORDING, "--max-restarts", 1, "x.py", expect=1)
    restart, end = events(box)
    assert (restart["event"], restart["culprits"], restart["run_id"]) == ("restart", [0], launch.run_id)
    assert (end["event"], end["outcome"], end["exit_code"], end["culprits"]) == ("end", "failed", 1, [0])
    assert end["cause"] == "exception"
    assert [attempt["cause"] for attempt in launch.report["attempts"]] == ["exception", "exception"]
    assert "$(touch harm)" in end["summary"] and not (box.work / "harm").exists()


STALLS_THEN_SLOWS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
while dist.get_rank() and not os.path.exists("go"):
    time.sleep(0.1)
while True:
    time.sleep(0.05 + 0.3 * dist.get_rank())
    dist.barrier()
"""


@pytest.mark.torch
@pytest.mark.slow
def test_a_stall_its_recovery_and_a_slow_rank_are_told(box):
    options = ["--nproc-per-node", 2, "--preload", "torch", "--stall-warning", 3]
    box.start(*RECORDING, *options, box.write("x.py", STALLS_THEN_SLOWS))
    until(lambda: events(box))
    box.write("go", "")
    until(lambda: len(events(box)) >= 3, 150)
    told = {each["event"]: each["culprits"] for each in events(box)}
    assert told == {"stall": [1], "recovery": [], "slow-rank": [1]} and "x.py" in events(box)[0]["summary"]


def test_a_disk_and_shared_memory_that_fill_up_are_told(box, cluster):
    cluster["node1"].sh(
        "mkdir /run/job; for d in /run/job /dev/shm; do mount -t tmpfs -o size=8m none $d; done"
    )
    cluster["node2"].sh(
        "mkdir /run/job; for d in /run/job /dev/shm; do mount -t tmpfs -o size=64m none $d; done"
    )
    fill = "import time\nfor d in ('.', '/dev/shm'): open(d + '/x', 'wb').write(bytes(8_200_000))\ntime.sleep(600)"
    launch = box.start(
        *box.hosts("node1", "node2"), *RECORDING, "--workdir", "/run/job", box.write("x.py", fill)
    )
    until(lambda: len(events(box)) == 2)
    launch.signal(signal.SIGTERM)
    launch.wait(143)
    assert {each["event"]: each["summary"] for each in events(box)} == {
        "disk": "node1: the disk of /run/job is nearly full: 0 of 8 MiB are free",
        "memory": "node1: /dev/shm is nearly full: 0 of 8 MiB are free",
        "end": "stopped by SIGTERM",
    }


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo no mail here >&2; exit 5", "ended with status 5\n  | no mail here"),
        ("sleep 600 & yes", "was killed"),
    ],
)
def test_a_command_that_fails_or_hangs_costs_nothing(box, command, words):
    box.write("x.py", "import os; assert os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'")
    launch = box.run("--cpu", "--on-event", command, "--max-restarts", 1, "x.py")
    assert launch.err.count(words) == 2 and launch.report["clean"], launch


def test_a_killed_launcher_takes_its_command_along(box):
    launch = box.start("--cpu", "--on-event", "touch began; sleep 600", box.write("x.py", ""))
    until((box.work / "began").exists)
    launch.signal(signal.SIGKILL)
    box.assert_nothing_left()


def test_the_manuals_webhook(box):
    need_programs("curl")
    posted = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        env = {"HOOK_URL": f"http://127.0.0.1:{server.server_port}/"}
        launch = box.run("--cpu", "--on-event", documented_command("curl"), box.write("x.py", ""), env=env)
    assert [(each["event"], each["run_id"]) for each in posted] == [("end", launch.run_id)]
    assert "warning" not in launch.err
