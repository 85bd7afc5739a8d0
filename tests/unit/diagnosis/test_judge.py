"""The verdict that an attempt's events lead to."""

import re
import signal
from dataclasses import replace
from typing import get_args

import pytest
from support import ROOT

from launcher import protocol as p
from launcher.diagnosis import events as e
from launcher.diagnosis.judge import judge, judge_an_error, judge_without_a_launcher
from launcher.diagnosis.verdict import Remedy
from launcher.diagnosis.workload_states import state_for
from launcher.errors import Refused, Unreachable
from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.render import endings, failure
from launcher.render.closing import beside_tracebacks
from launcher.render.report import build_report
from launcher.render.verdict import describe_verdict
from launcher.results.causes import Cause, outcome_of
from launcher.results.report import read_report
from launcher.slurm.job_state import Ending
from launcher.slurm.verdicts import ended_by_slurm

PLAN = make_plan([Host("a", slots=2), Host("b", slots=1)], [None, None], PlanOptions(cpu=True))
PEER_LEFT = "RuntimeError: gloo: Connection closed by peer"
TIMED_OUT = "RuntimeError: gloo: Timed out waiting 1800000ms"
TRANSFER = "RuntimeError: NCCL error: NET/IB : Got completion from peer 10.0.0.9<1> with error 12, opcode 0"
CHILD = """Traceback (most recent call last):
  File "/lib/python3/multiprocessing/process.py", line 1, in run
  File "/lib/python3/site-packages/torch/distributed/distributed_c10d.py", line 2, in init_process_group
"""


def state_after(happenings, tasks=()):
    """Each is an event, or a host's number and an event."""
    state = state_for(PLAN, e.Event(0, None, e.Began(0, 30, None, list(tasks), PLAN.to_json())))
    for time, each in enumerate(happenings, 1):
        host, what = each if isinstance(each, tuple) else (None, each)
        state.apply(e.Event(time, host, what))
    return state


def exits(rank, code=0, stderr="", **last_words):
    last = {"source": "probe", "stack": [], "steps": 1, **last_words}
    return p.Exited(rank, code, False, stderr, 0, {"last": last})


def raises(rank, message, **last_words):
    traceback = f'Traceback (most recent call last):\n  File "x.py", line 7, in main\n{message}'
    error = {"message": message, "stack": [["x.py", 7, "main", True]], "traceback": traceback}
    return exits(rank, 1, raised=error, **last_words)


def stalled(ended_by=""):
    return e.Stalled("stalled for 40 s in barrier", "", [2], ended_by and "It was ended.", 1800, 40, ended_by)


def sends(elements):
    return [{"group": "gloo:0", "seq": 1, "op": "all_reduce", "shape": [elements], "dtype": "float32"}]


def seen(*snapshots):
    return e.Examined([{"source": "probe", "stack": [], **each} for each in snapshots], [], [])


ATTEMPTS = [
    ("succeeded", 0, [], [exits(0), exits(1), exits(2)]),
    ("exception", 1, [1], [raises(0, PEER_LEFT), raises(1, "ValueError: bad")]),
    ("exit-code", 7, [2], [exits(2, 7)]),
    ("signal", 139, [1], [exits(1, -signal.SIGSEGV)]),
    ("backend-timeout", 1, [2], [stalled(), raises(0, TIMED_OUT)]),
    ("backend-timeout", 1, [], [raises(0, TIMED_OUT)]),
    ("backend-timeout", 134, [], [exits(0, -signal.SIGABRT, "Watchdog caught collective operation timeout")]),
    ("rank-absent", 1, [2], [raises(0, TIMED_OUT), seen({"rank": 2})]),
    ("rank-left", 1, [2], [exits(2), raises(0, PEER_LEFT), raises(1, PEER_LEFT)]),
    ("extra-collective", 1, [0], [exits(1), exits(2), raises(0, PEER_LEFT)]),
    (
        "mismatched-collectives",
        1,
        [2],
        [
            raises(0, "RuntimeError: op.preamble.length <= op.nbytes", calls=sends(4)),
            seen({"rank": 1, "calls": sends(4)}, {"rank": 2, "calls": sends(8)}),
        ],
    ),
    ("wrong-rendezvous", 1, [2], [raises(0, TIMED_OUT, torch=[0, 3]), seen({"rank": 2, "torch": [0, 3]})]),
    ("child-joined", 1, [1], [exits(1, 1, CHILD)]),
    ("transfer-failed", 1, [], [raises(0, TRANSFER)]),
    ("deadlock", 124, [2], [stalled("proof")]),
    ("stall-timeout", 124, [2], [stalled("timeout")]),
    ("progress-timeout", 124, [2], [stalled("progress")]),
    ("stalled", 124, [2], [e.Stalled("stalled", "", [2], "An earlier release ended it.")]),
    ("interrupted", 130, [], [e.Interrupted(signal.SIGINT)]),
    ("interrupted", 143, [2], [stalled(), e.Interrupted(signal.SIGTERM)]),
    ("time-limit", 124, [], [e.Interrupted(signal.SIGTERM, "--time-limit", 124)]),
    ("time-limit", 124, [], [(1, p.Ending("time-limit", []))]),
    ("agent-terminated", 143, [], [(1, p.Ending("terminated", []))]),
    ("host-lost", 69, [2], [raises(0, PEER_LEFT), (1, e.HostLost("it fell silent"))]),
    ("host-lost", 69, [0, 1], [(1, p.Ending("cut-off", [0]))]),
    ("host-lost", 69, [2], [(1, e.Unchecked())]),
    ("launcher-timeout", 69, [], [(1, p.Ending("launcher-timeout", []))]),
    ("launcher-lost", 69, [], [e.TakenOver("c"), (1, p.Ending("stream-closed", []))]),
]


@pytest.mark.parametrize(
    ("cause", "code", "culprits", "happenings"), ATTEMPTS, ids=[row[0] for row in ATTEMPTS]
)
def test_events_decide_the_cause_the_exit_code_and_the_culprits(cause, code, culprits, happenings):
    state = state_after(happenings)
    verdict = judge(state)
    assert (verdict.cause, verdict.exit_code, list(verdict.culprits)) == (cause, code, culprits)
    assert "broke down" not in describe_verdict(verdict, state).summary


def test_a_failed_task_counts_unless_it_was_stopped():
    started = [e.Assigned(task, worker=task) for task in range(3)]
    ended = [exits(0), p.Withdrawn(1), exits(1, 5), raises(2, "ModuleNotFoundError: No module named 'torch'")]
    verdict = judge(state_after([*started, *ended], tasks=[["a"], ["b"], ["c"]]))
    assert (verdict.cause, verdict.exit_code, verdict.culprits) == ("tasks-failed", 1, (2,))
    assert verdict.remedies == (Remedy.RETRY_THE_TASKS,)
    assert verdict.missing_modules == {"torch"}


def test_the_module_that_a_rank_lacks_is_known():
    verdict = judge(state_after([raises(1, "ModuleNotFoundError: No module named 'torch'")]))
    assert verdict.missing_modules == {"torch"}


def test_an_error_before_the_start_gives_its_cause():
    assert judge_an_error(Refused("a bad plan")).cause == "refused"
    assert judge_an_error(Unreachable("no answer")).cause == "unreachable"


@pytest.mark.parametrize(
    ("conclusion", "cause", "code"),
    [
        (endings.RUNNING, "running", None),
        (endings.taken_over("c"), "taken-over", 75),
        (endings.stopped_without_workers(e.Interrupted(signal.SIGINT)), "interrupted", 130),
    ],
)
def test_a_run_without_an_attempt_has_a_cause_in_its_report(conclusion, cause, code):
    report = build_report("0123456789", conclusion)
    assert (report["cause"], report["exit_code"]) == (cause, code)


def test_an_earlier_releases_report_has_its_outcome_as_its_cause():
    written = build_report("0123456789", endings.stopped_without_workers(e.Interrupted(signal.SIGINT)))
    del written["cause"]
    assert read_report(written)["cause"] == "stopped"


def test_a_run_that_survives_its_launcher_can_be_attached_to():
    verdict = judge_without_a_launcher(state_after([stalled()]), survives=True)
    assert (verdict.cause, verdict.culprits, verdict.remedies) == ("launcher-lost", (2,), (Remedy.ATTACH,))


@pytest.mark.parametrize(
    ("ending", "cause", "code"),
    [
        (Ending.TIME_LIMIT, "slurm-time-limit", 143),
        (Ending.PREEMPTED, "slurm-preempted", 143),
        (Ending.CANCELLED, "slurm-cancelled", 143),
        (Ending.REQUEUED, "requeued", 75),
        (Ending.NODE_FAILURE, "slurm-node-failure", 69),
        (Ending.OUT_OF_MEMORY, "slurm-out-of-memory", 137),
        (Ending.UNKNOWN, "launcher-lost", 69),
    ],
)
def test_slurm_gives_the_cause(ending, cause, code):
    verdict = ended_by_slurm(ending)
    assert (verdict.cause, verdict.exit_code) == (cause, code)


def test_a_job_that_stalled_until_slurms_time_limit_keeps_its_culprits_and_is_not_told_to_requeue():
    stop = e.Interrupted(signal.SIGTERM)
    healthy = ended_by_slurm(Ending.TIME_LIMIT, judge(state_after([stop])))
    stuck = ended_by_slurm(Ending.TIME_LIMIT, judge(state_after([stalled(), stop])))
    assert (healthy.culprits, healthy.remedies) == ((), (Remedy.USE_REQUEUE,))
    assert (stuck.culprits, stuck.remedies) == ((2,), ())


def test_a_stall_is_told_with_its_final_length_unless_only_its_text_was_recorded():
    def words(stall):
        state = state_after([stall, e.Interrupted(signal.SIGINT)])
        return describe_verdict(judge(state), state).stall

    assert words(replace(stalled(), text="other words", situation="in send")) == "stalled for 41 s in send"
    assert words(stalled()) == stalled().text


@pytest.mark.parametrize(("line", "is_told"), [(7, False), (9, True)])
def test_a_timeout_tells_where_the_culprit_was_at_the_end_only_if_it_has_moved(line, is_told):
    def look(line):
        return seen({"rank": 2, "source": "probe", "stack": [["x.py", line, "main", True]]})

    state = state_after([look(7), stalled(), raises(0, TIMED_OUT), look(line)])
    verdict = judge(state)
    assert verdict.cause == "backend-timeout"
    assert (f"main (x.py:{line})" in describe_verdict(verdict, state).lines[-2]) == is_told


def test_rewording_a_headline_does_not_change_what_is_left_of_its_traceback(monkeypatch):
    monkeypatch.setattr(failure, "_headline", lambda *_: "other words")
    state = state_after([raises(1, "ValueError: bad")])
    conclusion = describe_verdict(judge(state), state)
    assert "| ValueError: bad" in conclusion.summary
    assert "|" not in beside_tracebacks(conclusion, shown_by=1, left_out=[])


def test_a_fault_in_the_words_leaves_the_verdict(monkeypatch):
    monkeypatch.setattr(failure, "explain", lambda *_: 1 / 0)
    state = state_after([exits(2, 7)])
    conclusion = describe_verdict(judge(state), state)
    assert (conclusion.verdict.exit_code, conclusion.verdict.culprits) == (7, (2,))
    assert "ZeroDivisionError" in conclusion.summary


def test_the_manual_lists_every_cause_with_its_outcome():
    (page,) = (ROOT / "docs").rglob("json.md")
    _heading, *listed = re.findall(r"(?m)^\| `([a-z-]+)` \| `([a-z-]+)` \|", page.read_text())
    assert sorted(listed) == sorted((outcome_of(cause), cause) for cause in get_args(Cause))
