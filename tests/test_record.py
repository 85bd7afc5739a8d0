"""The run's folder, on disks and in company that are not ideal."""

import asyncio
import json
import os
import shutil
import socket
import stat
import threading

import pytest
from support import ROOT
from support.disks import mount_for_launches

from launcher import protocol as p
from launcher.common import runtime
from launcher.diagnosis import events
from launcher.errors import Refused
from launcher.record import logs, recorder, runs, schema
from launcher.record.folder import RunFolder
from launcher.record.runs import open_run

OWN_REPORT = "echo '{\"accuracy\": 0.9}' | tee out/report.json > out/run.json"


def test_a_slow_disk_and_a_flood_of_logs_cost_only_logs(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "runtime_dir", lambda: str(tmp_path))
    monkeypatch.setattr(recorder, "_LOG_BACKLOG", 4 << 20)
    responds, warnings = threading.Event(), []
    record = recorder.Recorder("0123456789", str(tmp_path / "run"), False, warnings.append)
    monkeypatch.setattr(record, "_is_replaced", lambda: not responds.wait())  # every write begins with this
    record.log("logs/all.log", b"first\n")
    for number in range(300):
        record.event(events.Event(number, 0, p.Started([(number, 1)])), 0)
        record.document("run.json", {"run_id": "0123456789", "launcher_host": str(number)})
        record.log("logs/all.log", b"x" * 100_000 + b"\n")
    responds.set()
    asyncio.run(record.drain(lambda: 60))
    record.close()
    lines = (tmp_path / "run/events.jsonl").read_text().splitlines()
    assert [json.loads(line)["time"] for line in lines] == list(range(300))
    assert record.folder.read("run.json")["launcher_host"] == "299"
    assert "too slow" in warnings[0] and (tmp_path / "run/logs/all.log").stat().st_size < logs.LOG_LIMIT // 8


def test_a_jobs_own_files_in_the_run_folder_are_kept(box):
    script = f"until [ -e out/report.json -a -e out/events.jsonl ]; do sleep 0.05; done; {OWN_REPORT}"
    launch = box.run("--cpu", "--run-dir", "out", "--no-python", "sh", "-c", script)
    for name in ("report.json", "run.json"):
        assert json.loads((box.work / "out" / name).read_text()) == {"accuracy": 0.9}
    assert box.run("report", launch.run_id, "--json").json["outcome"] == "succeeded"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("events.jsonl", '{"format": 1, "loss": 0.5}\n'),
        ("plan.json", '{"steps": 3}'),
        ("plan.json", '{"format": 1, "workers": [], "hosts": []}'),  # as from --dry-run --json
        ("run.json", "{}"),
        ("logs/all.log", "mine"),
    ],
)
@pytest.mark.repeat_after(2)
def test_a_users_file_in_the_folder_of_a_refused_launch_is_kept(box, name, content):
    box.run("--run-dir", "out", "absent.py", expect=2)
    own = box.write(f"out/{name}", content)
    assert "already holds" in box.run("--run-dir", "out", "--no-python", "true", expect=2).err
    assert own.read_text() == content


def test_the_journal_gives_way_to_the_jobs_own_events(box):
    script = "until [ -s out/events.jsonl ]; do sleep 0.05; done; echo '{}' >out/events.jsonl"
    box.run("--cpu", "--run-dir", "out", "--no-python", "sh", "-c", script)
    assert (box.work / "out/events.jsonl").read_text() == "{}\n"
    assert p.Exited in {type(each.what) for each in open_run(str(box.work / "out")).events()}


def test_a_pipe_in_a_run_folder_holds_nothing_up(box):
    (box.work / "out").mkdir()
    for name in ("run.json", "report.json"):
        os.mkfifo(box.work / "out" / name)
    assert "there is no run" in box.start("report", "out").wait(2, timeout=60).err
    assert "already holds" in box.start("--run-dir", "out", "--no-python", "true").wait(2, timeout=60).err


def test_a_run_folder_keeps_its_mode_and_serves_again_after_a_refusal(box):
    (folder := box.work / "out").mkdir()
    folder.chmod(0o2775)
    options = ["--cpu", "--run-dir", "out", "--no-python", "true"]
    with socket.create_server(("127.0.0.1", 0)) as taken:  # so that the refusal comes after the plan
        box.run("--master-port", taken.getsockname()[1], *options, expect=2)
    assert (folder / "plan.json").exists()
    box.run(*options)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o2775
    assert not any(path.stat().st_mode & 0o077 for path in folder.iterdir())


def test_the_users_own_cleaned_json_is_neither_replaced_nor_removed(tmp_path):
    (tmp_path / "cleaned.json").write_text('{"rows": 7}')
    folder = RunFolder(str(tmp_path))
    folder.write("cleaned.json", b'{"format": 1}')
    assert folder.read("cleaned.json")
    folder.remove("cleaned.json")
    assert not folder.read("cleaned.json") and (tmp_path / "cleaned.json").read_text() == '{"rows": 7}'


def test_a_detached_run_is_found_although_the_home_is_read_only(box):
    (box.root / "state").mkdir()
    mount_for_launches(box, f"mount -t tmpfs -o ro none {box.root}/state")
    launch = box.run("--cpu", "--detach", "--no-python", "sleep", "600")
    assert "Read-only file system" in launch.err
    assert "stopped by `launch stop`" in box.run("stop", launch.out.strip()).err


@pytest.mark.parametrize("field", ["wrap", "python", "ssh_config", "name"])
@pytest.mark.parametrize("place", ["copied", "writable by others"])
@pytest.mark.repeat_after(1)
def test_no_command_in_someone_elses_run_json_is_run(box, field, place):
    folder = box.run("--cpu", "--no-python", "true").folder
    if place == "copied":
        folder = shutil.copytree(folder, box.work / "theirs")
    else:
        (folder / "run.json").chmod(0o666)
    program = box.write("program", f"#!/bin/sh\ntouch {box.work}/ran\n")
    program.chmod(0o755)
    about = json.loads((folder / "run.json").read_text())
    host = about["hosts"][0]
    if field == "wrap":
        about["wrap"] = str(program)
    elif field == "python":
        about["wrap"], host["python"], host["port"] = None, str(program), None
    else:
        about["ssh_config"] = str(box.write("config", f"ProxyCommand {program}"))
        host |= {"name": f"`{program}`" if field == "name" else "127.0.0.1", "port": 9}
    (folder / "run.json").write_text(json.dumps(about))
    (folder / "report.json").unlink()
    box.write("bin/ssh", '#!/bin/sh\necho "$@" >> ssh-calls; exit 255').chmod(0o755)
    env = {"PATH": f"{box.work}/bin:{box.env['PATH']}"}
    for command in (["cleanup", "--dry-run"], ["stop"], ["attach"], ["status"], ["logs"]):
        code = box.start(*command, folder, env=env).wait().code
        assert code == 2 or field not in ("wrap", "name") or command[0] in ("status", "logs")
    calls = (box.work / "ssh-calls").read_text() if (box.work / "ssh-calls").exists() else ""
    assert not (box.work / "ran").exists() and "config" not in calls and "program" not in calls


def test_every_event_has_a_place_in_the_journal_and_keeps_all_its_fields():
    own = [kind for kind in vars(events).values() if getattr(kind, "__module__", "") == events.__name__]
    for kind in {*own, *p.HISTORY} - {events.Event, p.Accepted}:
        what = kind(*([] for _ in kind._fields))
        kept = schema.from_line(json.loads(json.dumps(schema.to_line(events.Event(1, 2, what, 3, 4), 5))))
        expected = what._replace(**p.Ending._field_defaults) if kind is p.Ending else what
        assert kept == events.Event(1, 2, expected, 3, 4) and type(kept.what) is kind


def test_format_1_keeps_its_names_on_disk():
    lines = (ROOT / "tests/formats/1/killed/events.jsonl").read_text().splitlines()
    (old,) = [line for line in map(json.loads, lines) if line["event"] == "Examined"]
    event = schema.from_line(old)
    assert {"idle_seconds", "progress_count"} <= event.what.snapshots[0].keys()
    assert schema.to_line(event, 0)["snapshots"] == old["snapshots"]


def test_a_slurm_job_that_a_live_runs_id_begins_with_is_not_guessed(tmp_path, monkeypatch):
    def run(run_id, **about):
        return runs.Run(RunFolder(str(tmp_path)), {"run_id": run_id, **about})

    in_slurm, other = run("abcdef0123", slurm_job="12"), run("12abcdef01")
    monkeypatch.setattr(runs, "all_runs", lambda: [in_slurm, other])
    monkeypatch.setattr(runs.Run, "is_over", True)
    assert runs.find_run("12") is in_slurm
    monkeypatch.setattr(runs.Run, "is_over", False)
    with pytest.raises(Refused, match="12 fits several runs"):
        runs.find_run("12")
