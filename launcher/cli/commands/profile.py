"""`launch profile`."""

import json
import os
import time
from typing import IO, Any

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import rank_set, run_parser, whole
from launcher.client import live
from launcher.common import runtime
from launcher.errors import Refused
from launcher.probe.pytorch.trace import NOTE_KEY
from launcher.record.folder import trace_part
from launcher.record.runs import Run, find_run
from launcher.render.stacks import group_by
from launcher.render.trace import joint_events

_STEPS, _MOST_STEPS = 3, 100
_POLL_INTERVAL = 0.3
_PATIENCE, _WITHDRAWAL_PATIENCE = 10.0, 2.0
_RETURNS_HERE, _RETURNS_THROUGH_SLURM = 5.0, 60.0


def main(words: list[str]) -> int:
    parser = run_parser("profile", "Trace a few steps of a running job, and write one file for Perfetto.")
    add = parser.add_argument
    add(
        "--steps",
        type=lambda text: whole(text, 1, _MOST_STEPS),
        default=_STEPS,
        metavar="N",
        help="how many (3)",
    )
    add("--ranks", type=rank_set, default=(), metavar="LIST", help="only these ranks, such as 0,4-7")
    add("--output", metavar="FILE", help="where to write it (trace-RUN-step-N.json)")
    parsed = parser.parse_args(words)
    if parsed.output is not None and os.path.isdir(parsed.output or "."):
        raise Refused("--output needs the name of a file\n  Write it as in --output trace.json")
    if not os.access(folder := os.path.dirname(parsed.output or "") or ".", os.W_OK):
        raise Refused(f"cannot write to the folder {folder}\n  Choose another with --output FILE.")
    run = find_run(parsed.run)
    token = os.urandom(8).hex()
    try:
        profile = _await_profile(run, token, parsed.steps, sorted(parsed.ranks))
    except KeyboardInterrupt:
        live.ask(run, _WITHDRAWAL_PATIENCE, ask="profile", token=token, withdraw=True, steps=0, ranks=[])
        raise
    for problem, ranks in group_by(dict(profile["problems"])):
        terminal.say(f"no trace of {wording.ranks(ranks)}: {problem}", "warning")
    if not (traces := sorted(profile["traces"], key=lambda each: each["rank"])):
        raise Refused("no rank could be profiled\n  The job goes on as before.")
    path = parsed.output or f"trace-{run.id}-step-{profile['first_step']}.json"
    try:
        with open(path, "w", encoding="utf-8") as file:
            _join(run, traces, profile["began"], file)
    except (OSError, ValueError) as error:
        raise Refused(
            f"cannot write {path}: {error}\n  Try again, with fewer --steps or another --output."
        ) from None
    finally:
        runtime.remove(*(run.folder.file(trace_part(each["rank"])) for each in traces))
    what = f"{wording.count(parsed.steps, 'step')} of {wording.ranks(each['rank'] for each in traces)}"
    terminal.show(f"wrote {path}: {what}, {wording.size(os.path.getsize(path))}")
    terminal.show("Open it at https://ui.perfetto.dev, which keeps it in your browser.")
    return 0


def _await_profile(run: Run, token: str, steps: int, ranks: list[int]) -> dict[str, Any]:
    # If this command is killed, the launcher ends the profile after that many seconds.
    returns_within = _RETURNS_HERE if run.launched_here else _RETURNS_THROUGH_SLURM
    request = {
        "ask": "profile",
        "token": token,
        "steps": steps,
        "ranks": ranks,
        "returns_within": returns_within,
    }
    has_begun = False
    while (answer := live.ask(run, _PATIENCE, **request)) is not None:
        if "refusal" in answer:
            raise Refused(answer["refusal"])
        if "token" not in answer:
            raise Refused(
                f"run {run.id} was started by an older launcher\n  Only a new launch can be profiled."
            )
        if answer["is_over"]:
            return answer
        if not has_begun:
            has_begun = True
            terminal.say(
                f"profiling {wording.count(steps, 'step')} of run {run.id}, from step {answer['first_step']:,}"
            )
        time.sleep(_POLL_INTERVAL)
    if run.is_over and run.outcome != "launcher-lost":
        raise Refused(f"run {run.id} is over, so it cannot be profiled\n  See `launch report {run.id}`.")
    raise Refused(
        f"the launcher of run {run.id} does not answer, and a profile needs it\n  See `launch status {run.id}`."
    )


def _join(run: Run, traces: list[dict[str, Any]], began: float, file: IO[str]) -> None:
    """Only one rank's trace is in memory at a time."""
    notes: dict[int, str] = {}
    separator = '{"displayTimeUnit": "ms", "traceEvents": [\n'
    for each in traces:
        with open(run.folder.file(trace_part(each["rank"])), encoding="utf-8", errors="replace") as part:
            trace = json.load(part, strict=False)
        if NOTE_KEY in trace:
            notes[each["rank"]] = trace[NOTE_KEY]
        for event in joint_events(trace, each["rank"], each["host"], began + each["clock_lead"]):
            file.write(separator + json.dumps(event))
            separator = ",\n"
    file.write("\n]}\n" if separator == ",\n" else separator + "]}\n")
    for note, ranks in group_by(notes):
        terminal.say(f"{wording.ranks(ranks)}: {note}", "warning")
