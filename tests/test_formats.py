"""What earlier releases wrote still opens. tests/formats/README.md describes the fixtures."""

import json
import os
import shutil

import pytest
from support import ROOT

FORMATS = ROOT / "tests" / "formats"


@pytest.mark.parametrize(
    ("name", "outcome", "culprits", "code"),
    [
        ("1/failed", "failed", [1], 1),
        ("1/killed", "launcher-lost", [1], 69),
        ("1/restarted", "succeeded", [], 0),
        ("1/shared", "failed", [1], 1),
    ],
)
def test_folders_of_earlier_releases_open_whole(box, name, outcome, culprits, code):
    copy = shutil.copytree(FORMATS / name, box.work / "run")
    if outcome == "launcher-lost":  # only its own machine can tell that a launcher is dead
        about = json.loads((copy / "run.json").read_text())
        (copy / "run.json").write_text(json.dumps(about | {"launcher_host": os.uname().nodename}))
    report = box.run("report", copy, "--json").json
    assert (report["outcome"], report["culprits"], len(report["ranks"])) == (outcome, culprits, 2)
    assert report["summary"].splitlines()[0] in box.run("report", copy).out
    assert len(box.run("status", copy, "--json").json["ranks"]) == 2
    assert box.run("logs", copy).out == (FORMATS / name / "logs/all.log").read_text()
    box.run("wait", copy, expect=code)


def test_an_earlier_releases_sweep_opens_whole(box):
    copy = shutil.copytree(FORMATS / "1/sweep", box.work / "run")
    tasks = box.run("report", copy, "--json").json["tasks"]
    assert [task["exit_code"] for task in tasks] == [0, 1, 0]
    assert box.run("logs", copy, "--task", 1).out.count("task b") == 2
    box.run("wait", copy, expect=1)
