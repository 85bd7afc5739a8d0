"""Workers and ranks are two things. Here each of two workers has two ranks below it."""

import pytest

from launcher import protocol as p
from launcher.diagnosis import events as e
from launcher.diagnosis.judge import judge
from launcher.diagnosis.roster import Placement, Roster
from launcher.diagnosis.standstill import idle_for
from launcher.diagnosis.watchdog import Watchdog
from launcher.diagnosis.workload_states import GroupState
from launcher.planning.hosts import Host
from launcher.planning.model import Device, Plan, Worker
from launcher.render.findings import as_event
from launcher.render.report import rank_reports
from launcher.render.status import live_rows
from launcher.render.verdict import describe_verdict

PLAN = Plan((Host("a"), Host("b")), (Worker(0, 0, "a", 0, Device()), Worker(1, 0, "b", 1, Device())))
# No rank has the number of its worker, so that one cannot pass for the other.
RANKS_BELOW = {0: [1, 3], 1: [0, 2]}
PEER_LEFT = "RuntimeError: gloo: Connection closed by peer"
GROUP = "gloo:0"


def state_after(*happenings):
    """Both workers have started, as pids 100 and 101. A rank has the GPU of its local rank."""
    roster = Roster(PLAN, world_size=4)
    for worker, ranks in RANKS_BELOW.items():
        for local_rank, rank in enumerate(ranks):
            roster.add(rank, Placement(PLAN.workers[worker], local_rank, Device(True, local_rank)))
    state = GroupState(roster, e.Event(0, None, e.Began(0, 30, None, [], PLAN.to_json())))
    state.apply(e.Event(0, None, p.Started([(0, 100), (1, 101)])))
    for time, each in enumerate(happenings, 1):
        host, what = each if isinstance(each, tuple) else (None, each)
        state.apply(e.Event(time, host, what))
    return state


def exits(worker, code, **evidence):
    return p.Exited(worker, code, False, "", 0, evidence)


def error(message):
    return {"message": message, "stack": [["train.py", 7, "main", True]], "traceback": message}


def snapshot(rank, is_waiting):
    found = {"rank": rank, "source": "probe", "idle_seconds": 40, "torch_version": "2.13.0"}
    found |= {"reached": {GROUP: 4}, "completed": {GROUP: 4}, "stack": [["train.py", 9, "main", True]]}
    if is_waiting:
        pending = {"kind": "collective", "op": "all_reduce", "seq": 5, "group": GROUP}
        found |= {"reached": {GROUP: 5}, "operations": [pending], "waiting": True}
    return found


def look_without(late):
    return e.Examined([snapshot(rank, is_waiting=rank != late) for rank in range(4)], [], [])


@pytest.mark.parametrize(("late", "where"), [(0, "b, GPU 0"), (2, "b, GPU 1"), (3, "a, GPU 1")])
def test_a_stall_names_the_rank_with_its_host_and_its_gpu(late, where):
    state = state_after()
    stalled = as_event(Watchdog(state).examine(40, look_without(late))[-1], state)
    assert stalled.culprits == [late]
    (row,) = [line for line in stalled.text.splitlines() if where in line]
    assert f"rank {late}" in row


def test_status_lists_every_rank():
    state = state_after()
    state.hear(1, [{"rank": rank, "steps": 10 + rank} for rank in range(4)])
    state.apply(e.Event(2, 0, exits(0, 0)))
    rows = live_rows(state, look_without(2), {}, ())
    assert [(row["rank"], row["host"], row["gpu"], row["steps"], row["state"]) for row in rows] == [
        (0, "b", 0, 10, "waiting"),
        (1, "a", 0, 11, "exited 0"),
        (2, "b", 1, 12, "running"),
        (3, "a", 1, 13, "exited 0"),
    ]
    assert sorted(state.statuses) == state.running_ranks == [0, 2]


def test_a_ranks_exception_is_the_cause_and_its_workers_exit_gives_the_code():
    state = state_after(p.Raised(1, error(PEER_LEFT)), p.Raised(2, error("ValueError: bad")), exits(1, 7))
    verdict = judge(state)
    assert (verdict.cause, verdict.culprits, verdict.exit_code) == ("exception", (2,), 7)
    assert "rank 2 (b, GPU 1, pid 101) raised ValueError: bad" in describe_verdict(verdict, state).summary


def test_last_words_go_to_the_rank_that_said_them_and_clear_the_other():
    last = {"rank": 2, "progress_count": 3, "steps": 12, "stack": [], "raised": error("ValueError: bad")}
    state = state_after(exits(1, 7, last=last))
    assert [each.rank for each in judge(state).grounds.failures] == [2]
    assert [(each["steps"], each["exit_code"]) for each in rank_reports(state)] == [
        (None, 7),
        (None, None),
        (12, 7),
        (None, None),
    ]


def test_a_lost_host_takes_all_ranks_below_its_worker():
    assert judge(state_after((0, e.HostLost("it is silent")))).culprits == (1, 3)


def test_success_takes_the_exits_of_the_workers():
    assert not state_after(exits(0, 0)).is_ending
    state = state_after(exits(0, 0), exits(1, 0))
    assert describe_verdict(judge(state), state).summary.startswith("2 workers finished")


def test_a_job_is_idle_only_for_as_long_as_every_rank_is():
    state = state_after()
    state.hear_idle(60, 0, [(1, 50), (3, 50)])
    state.hear_idle(60, 1, [(0, 50)])
    assert idle_for(state, 60) == 0
    state.hear_idle(60, 1, [(0, 50), (2, 45)])
    assert idle_for(state, 60) == 45
