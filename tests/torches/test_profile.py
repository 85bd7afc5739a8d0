"""`launch profile`, on a running job."""

import json
import signal

import pytest
from support import EXAMPLES, until

pytestmark = [pytest.mark.torch, pytest.mark.own]
TRAINS = """
import os, loop, torch
model, optimizer = loop.start()
for step in range(100_000):
    loop.take_step(model, optimizer)
    if step == 3:
        print("training")
    if os.path.exists("own") and not os.path.exists(f"done-{loop.RANK}"):
        with torch.profiler.profile() as own:
            loop.take_step(model, optimizer)
        print("own profile has", sum("SGD.step" in event.name for event in own.events()))
        open(f"done-{loop.RANK}", "w").close()
"""


@pytest.mark.core
def test_all_ranks_are_traced_in_the_same_steps_and_a_scripts_own_profiler_is_left_alone(box, build):
    options = build.options(2, preload="torch,torch._dynamo", PYTHONPATH=EXAMPLES / "slow")
    launch = box.start(*options, box.write("x.py", TRAINS))
    launch.wait_for("training", 2)
    until(lambda: all(rank["steps"] for rank in box.run("status", launch.run_id, "--json").json["ranks"]))
    assert "2 steps of ranks 0-1" in box.run("profile", "--steps", 2, "--output", "trace.json").out
    events = json.loads((box.work / "trace.json").read_text())["traceEvents"]
    tracks = {each["args"]["name"]: each["pid"] for each in events if each["name"] == "process_name"}
    steps = [
        sorted(
            e["ts"]
            for e in events
            if e["pid"] == tracks[f"rank {rank} (localhost)"] and "SGD.step" in e["name"]
        )
        for rank in (0, 1)
    ]
    assert [len(each) for each in steps] == [2, 2]
    # Each rank's first step is nearer to the other's first than to its second.
    assert max(steps[0][0], steps[1][0]) < min(steps[0][1], steps[1][1])

    box.write("own", "")
    launch.wait_for("own profile has 1", 2)
    assert "the script has a profiler of its own" in box.run("profile", expect=2).err
    launch.signal(signal.SIGTERM)
    assert launch.wait().report["outcome"] == "stopped" and not list(launch.folder.rglob("*trace*.json"))
    assert "is over" in box.run("profile", launch.run_id, expect=2).err
