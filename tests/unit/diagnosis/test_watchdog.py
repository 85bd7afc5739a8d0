"""The watchdog's decisions, without processes or clocks."""

import json
import random
import typing

import pytest
from support import ROOT

from launcher.agent.autonomy import Situation, reason_to_end
from launcher.agent.workers.statuses import StatusFeed, is_whole
from launcher.common import reports
from launcher.diagnosis import checked, evidence
from launcher.diagnosis.attempt_state import status_interval
from launcher.diagnosis.events import Began, Blind, Event, Examined, Recovered
from launcher.diagnosis.evidence import RankSnapshot, RankStatus
from launcher.diagnosis.hosts import Hearing, lost_hosts
from launcher.diagnosis.speed.stragglers import WINDOW, StragglerDetector
from launcher.diagnosis.stall.proof import unwinding_rank
from launcher.diagnosis.stall.search import diagnose
from launcher.diagnosis.watchdog import Watchdog
from launcher.diagnosis.workload_states import state_for
from launcher.planning.assign import make_plan
from launcher.planning.hosts import Host
from launcher.planning.model import PlanOptions
from launcher.probe.pytorch import entries
from launcher.record import schema
from launcher.render.stall import describe_situation

GPU = "nccl:0"
ERROR = {"message": "ValueError: a bad sample", "stack": [["train.py", 7, "main", True]]}


def collective(op="all_reduce", seq=5, group="gloo:0", **more):
    return {"kind": "collective", "op": op, "seq": seq, "group": group, "timeout": 1800, **more}


def inside(*operations, idle_seconds=40, waiting=True, **more):
    numbered = [each for each in operations if each["kind"] == "collective"]
    position = {
        "reached": {each["group"]: each["seq"] for each in numbered},
        "completed": {each["group"]: each["seq"] - 1 for each in numbered},
    }
    return (
        outside()
        | position
        | {"operations": list(operations), "idle_seconds": idle_seconds, "waiting": waiting, **more}
    )


def outside(seq=4, group="gloo:0", exited=None, **more):
    position = {"reached": {group: seq}, "completed": {group: seq}, "departure": exited and [0, exited]}
    return {"source": "probe", "idle_seconds": 40, "torch_version": "2.13.0+cpu", **position, **more}


def on_gpu(op="all_reduce", seq=5, started=None, **more):
    return inside(collective(op, seq, GPU, started=started), **more)


def horovod(name, op="allreduce", submitted=()):
    return inside({"kind": "horovod", "op": op, "name": name}, submitted=[f"{op} {name or ''}", *submitted])


def transfer(op, *peers):
    return inside({"kind": "transfer", "op": op, "group": "gloo:0", "ranks": list(peers)})


def joining(rank, size):
    return inside(
        {"kind": "join", "op": "init", "group": f"world:{size}", "seq": 1, "joins_as": [rank, size]}
    )


def typed(snapshots):
    return {rank: checked.read(RankSnapshot, {**each, "rank": rank}) for rank, each in enumerate(snapshots)}


def verdict(*snapshots):
    stall = diagnose(typed(snapshots), len(snapshots), 30)
    assert stall is None or describe_situation(stall, typed(snapshots), None)
    return stall and (stall.kind.value, stall.culprits, stall.proven_for)


@pytest.mark.parametrize(
    ("snapshots", "expected"),
    [
        ([inside(collective()), outside()], ("late", [1], None)),
        ([inside(collective(), idle_seconds=29), outside()], None),
        ([inside(collective(), waiting=False, still=1), outside()], None),
        ([outside(), outside()], None),
        ([inside(collective()), inside(collective())], ("stuck", [], None)),
        ([inside(collective()), outside(seq=5), outside()], ("late", [2], None)),
        ([inside(collective(ranks=[0, 2])), outside(), outside()], ("late", [2], None)),
        ([transfer("recv", 1), transfer("recv", 0)], ("cycle", [0, 1], None)),
        ([transfer("recv", 1), transfer("send", 0)], ("stuck", [], None)),
        # Any sender will do, so one is named only if no other is left.
        ([transfer("recv", 0, 1, 2), outside(), outside()], ("unclear", [], None)),
        ([transfer("recv", 0, 1, 2), outside(exited=50), outside()], ("late", [2], None)),
        (
            [inside(collective()), inside(collective()), inside(collective("barrier"), idle_seconds=7)],
            ("mismatch", [2], 7),
        ),
        ([inside(collective()), inside(collective("barrier"))], ("mismatch", [0, 1], 40)),
        ([inside(collective()), inside(collective("barrier"), handling=ERROR)], ("mismatch", [1], 40)),
        ([inside(collective()), outside(exited=12)], ("exited", [1], 12)),
        ([inside(collective()), outside(seq=5, exited=50), outside()], ("late", [2], None)),
        ([joining(0, 2), outside(exited=12, reached=None)], ("exited", [1], 12)),
        # A rank that cannot be seen is named only when nobody is known to be late.
        ([inside(collective()), {"source": "memory"}], ("silent", [1], None)),
        ([inside(collective()), {"source": "memory"}, outside()], ("late", [2], None)),
        # Horovod matches by name, in any order.
        (
            [horovod("a", submitted=["allreduce b"]), horovod("b", submitted=["allreduce a"]), outside()],
            ("late", [2], None),
        ),
        ([horovod("a"), horovod("b")], ("cycle", [0, 1], None)),
        ([horovod(None, "join"), outside(idle_seconds=1)], None),
    ],
)
def test_diagnosis(snapshots, expected):
    assert verdict(*snapshots) == expected


@pytest.mark.parametrize(
    ("snapshots", "expected"),
    [
        # Another backend, another generation, siblings of one name, or members that are not known.
        ([inside(collective()), inside(collective("barrier", group=GPU))], ("cycle", [], None)),
        ([inside(collective()), inside(collective("barrier", group="gloo:0/2"))], ("cycle", [0, 1], None)),
        (
            [
                inside(collective(ranks=[0, 1])),
                outside(),
                inside(collective("gather", ranks=[2, 3])),
                outside(),
            ],
            ("late", [1, 3], None),
        ),
        ([inside(collective(ranks=[])), inside(collective("barrier", ranks=[]))], ("unclear", [], None)),
        # Work that nobody waits for, a batch, and a barrier that NCCL runs as an all-reduce.
        ([inside(collective(), waiting=False), outside(exited=50)], ("late", [1], None)),
        ([on_gpu(elsewhere=True), outside(group=GPU, exited=50)], ("late", [1], None)),
        ([on_gpu(), inside(collective("broadcast", group=GPU, batched=True))], ("stuck", [], None)),
        ([on_gpu(), on_gpu("barrier")], ("stuck", [], None)),
        # A rank that left no last words, or that a transfer waits for.
        ([inside(collective()), outside(exited=50, reached=None)], ("late", [1], None)),
        ([transfer("recv", 1), outside(exited=50)], ("late", [1], None)),
        # A torch or a backend that is not tested.
        ([inside(collective(), torch_version="2.17.0"), outside(exited=50)], ("late", [1], None)),
        ([on_gpu(torch_version="2.4.1"), on_gpu("broadcast")], ("mismatch", [0, 1], None)),
        ([inside(collective(group="ucc:0")), outside(group="ucc:0", exited=50)], ("late", [1], None)),
        # A world that the script numbers itself.
        ([joining(0, 2), outside(), outside(exited=50)], ("unclear", [], None)),
        (
            [inside(collective(), torch=[0, 2]), outside(exited=50), outside(torch=[1, 2])],
            ("late", [2], None),
        ),
        (
            [inside(collective(ranks=[0, 1]), torch=[1, 3]), outside(torch=[2, 3]), outside(torch=[0, 3])],
            ("late", [2], None),
        ),
    ],
)
def test_what_is_no_proof(snapshots, expected):
    assert verdict(*snapshots) == expected


@pytest.mark.parametrize(
    ("snapshots", "expected"),
    [
        ([on_gpu(reached={GPU: 40}), on_gpu(reached={GPU: 9})], ("stuck", [], None)),
        ([on_gpu(seq=9), on_gpu(reached={GPU: 20})], ("late", [1], None)),
        ([outside(5, GPU), on_gpu(), on_gpu()], ("late", [1, 2], None)),
        # A broadcast's root may be done before the others have started.
        ([outside(5, GPU), on_gpu("broadcast"), on_gpu("broadcast")], ("stuck", [], None)),
        ([on_gpu(started=True), on_gpu(started=False)], ("late", [1], None)),
        ([on_gpu(started=False), on_gpu(started=False)], ("stuck", [], None)),
    ],
)
def test_issued_is_not_completed(snapshots, expected):
    assert verdict(*snapshots) == expected


def test_the_headline_is_the_operation_nearest_the_culprit():
    snapshots = typed(
        [transfer("send", 1) | {"idle_seconds": 90}, inside(collective(ranks=[1, 2])), outside()]
    )
    text = describe_situation(diagnose(snapshots, 3, 30), snapshots, None)
    assert text.startswith("in all_reduce (collective 5 of the group of ranks 1-2)\n  missing  rank 2")


@pytest.mark.parametrize(
    ("peer", "own", "is_ended"),
    [
        (on_gpu(), {}, True),
        (on_gpu(), {"reached": {GPU: 5}, "handling": {"message": "RuntimeError: CUDA error: ECC"}}, True),
        (on_gpu(), {"reached": {GPU: 5}}, False),
        (on_gpu(), {"unwinding": False}, False),
        (on_gpu(), {"idle_seconds": 1}, False),
        (outside(group=GPU), {}, False),
        (inside(collective(group=GPU, ranks=[0])), {}, False),
    ],
)
def test_an_exception_ends_the_job_only_if_its_rank_is_destroying_a_group_that_needs_it(peer, own, is_ended):
    unwinding = outside(group=GPU, handling=ERROR, unwinding=True) | own
    assert unwinding_rank(typed([peer, unwinding]), 2) == (1 if is_ended else None)


def entry(name, seq, p2p=0, state="scheduled"):
    fields = {"process_group": ["0", "default_pg"], "timeout_ms": 600_000, "retired": state == "completed"}
    return {
        "profiling_name": f"nccl:{name}",
        "collective_seq_id": seq,
        "p2p_seq_id": p2p,
        "state": state,
        "is_p2p": "<-" in name or "->" in name,
        **fields,
    }


def test_a_batch_takes_the_state_of_its_closing_entry():
    def batch(p2p, state):
        return [entry("send 0->1", 2, p2p), entry("recv 0<-1", 2, p2p), entry("coalesced", 2, p2p, state)]

    assert entries.pending([entry("broadcast", 2, 0, "completed"), *batch(1, "completed")]) == []
    unfinished = entries.pending([*batch(1, "completed"), *batch(2, "scheduled"), *batch(3, "scheduled")])
    found = entries.oldest_operations(unfinished, GPU, [4, 7], timed=False)
    assert [(each["op"], each["ranks"], e["p2p_seq_id"], count) for e, each, count in found] == [
        ("send", [7], 2, 2),
        ("recv", [7], 2, 2),
    ]


def test_an_entry_that_was_never_launched_is_not_pending_for_ever():
    never, send = entry("all_reduce", 1), entry("send 0->1", 1, 1)
    assert entries.pending([never, send, entry("all_reduce", 2, 1, "completed")]) == [send]
    assert entries.pending([never, send, entry("send 0->1", 1, 2, "completed")]) == [never]


def test_a_groups_oldest_pending_collective_is_reported_in_the_users_terms():
    unfinished = entries.pending([entry("_all_gather_base", seq) for seq in range(3, 500)])
    ((_, operation, _),) = entries.oldest_operations(unfinished, GPU, None, timed=False)
    assert (operation["op"], operation["seq"], operation["timeout"]) == ("all_gather", 3, 600)


def test_every_field_that_a_probe_sends_is_read():
    def fields(*kinds):
        return {name for kind in kinds for name in typing.get_type_hints(kind)}

    assert fields(reports.Snapshot) - {"process"} <= fields(RankSnapshot, RankStatus)
    assert fields(reports.Operation) == fields(evidence.Operation)


@pytest.mark.parametrize(
    "damage", [{"idle_seconds": "long"}, {"operations": [{"kind": "new"}]}, {"stack": [3]}, {"rank": 9}]
)
def test_a_malformed_snapshot_counts_as_not_seen(damage):
    seen = Examined([outside(rank=0), outside(rank=1) | damage], [], [])
    assert list(two_ranks().read(seen)) == [0]


@pytest.mark.parametrize("run", ["failed", "killed"])
def test_the_snapshots_of_format_1_are_read(run):
    lines = (ROOT / "tests" / "formats" / "1" / run / "events.jsonl").read_text().splitlines()
    (seen,) = [e.what for e in map(schema.from_line, map(json.loads, lines)) if isinstance(e.what, Examined)]
    assert [bool(each.operations) for each in two_ranks().read(seen).values()] == [True, False]


def two_ranks(stall_timeout=None):
    plan = make_plan([Host("a", slots=2)], [None], PlanOptions(cpu=True))
    return state_for(plan, Event(0, None, Began(0, 30, stall_timeout, [], plan.to_json())))


def named(ranks, extra, seed, windows=22):
    """Samples 400 ms steps forty times in each window. `extra` gives a rank's further seconds in a step."""
    rng, pace, found = random.Random(seed), StragglerDetector(), set()
    statuses = {
        r: {"sampled": 0, "waited": 0, "progress_count": 0, "steps": 0, "step_seconds": 0.45, "lines": []}
        for r in range(ranks)
    }
    for window in range(windows):
        steps = [[0.4 + extra(rank, 4 * window + step, rng) for rank in range(ranks)] for step in range(4)]
        total = sum(map(max, steps))
        for rank, old in statuses.items():
            share = 1 - sum(step[rank] for step in steps) / total
            waited = sum(rng.random() < share for _ in range(40)) * WINDOW / 40
            counts = {"progress_count": window + 1, "steps": 4 * (window + 1)}
            statuses[rank] = (
                old | counts | {"sampled": old["sampled"] + WINDOW, "waited": old["waited"] + waited}
            )
        found |= {slow.rank for slow in pace.close_window({r: RankStatus(**s) for r, s in statuses.items()})}
    return found


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("ranks", [2, 16])
def test_pace(ranks, seed):
    assert named(ranks, lambda rank, step, rng: 0.05 * (rank == 1), seed) == {1}
    assert named(ranks, lambda rank, step, rng: rng.uniform(0, 0.1), seed, 200) == set()
    assert named(ranks, lambda rank, step, rng: 0.1 * (step % ranks == rank), seed, 200) == set()
    assert named(ranks, lambda rank, step, rng: 0.05 * (step // 10 % ranks == rank), seed, 200) == set()
    assert named(ranks, lambda rank, step, rng: 5.0 * (rank == 0 and step % 40 == 0), seed, 200) == set()


def test_a_host_is_lost_only_with_a_witness():
    assert lost_hosts([Hearing(0, [(1, 40)]), Hearing(40, [])], 30) == [1]
    assert lost_hosts([Hearing(0, [(1, 0)]), Hearing(40, [])], 30) == []
    assert lost_hosts([Hearing(0, [(1, 40)]), Hearing(0, [(0, 40)])], 30) == []
    assert lost_hosts([Hearing(40, [(1, 40)]), Hearing(40, [])], 30) == []
    assert lost_hosts([Hearing(0, [(2, 40)]), Hearing(0, [(2, 1)]), Hearing(40, [])], 30) == []


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"launcher_silence": 900}, None),
        ({"lost_peers": [1]}, None),
        ({"launcher_silence": 29, "lost_peers": [1]}, None),
        ({"launcher_silence": 32, "lost_peers": [1]}, "cut-off"),
        ({"launcher_silence": 1000}, "launcher-timeout"),
        ({"launcher_silence": 6, "failed": True}, "worker-failed"),
        ({"launcher_silence": 32, "running": False, "lost_peers": [1]}, "finished"),
    ],
)
def test_an_agents_own_decisions(changes, reason):
    assert reason_to_end(Situation(0, True, True, False, False, [])._replace(**changes), 30, 1000) == reason


def test_a_stall_is_found_although_its_host_missed_the_first_look():
    state = two_ranks()
    watchdog = Watchdog(state)
    state.hear(0, [{"rank": rank, "progress_count": 5, "idle_seconds": 0} for rank in (0, 1)])
    assert watchdog.wants_a_look(30) and watchdog.examine(30, Examined([], [], [])) == []
    assert not watchdog.wants_a_look(35) and watchdog.wants_a_look(60)
    seen = Examined(
        [inside(collective(), rank=0, progress_count=5), outside(rank=1, progress_count=5)], [], []
    )
    assert watchdog.examine(60, seen)[-1].stall.culprits == [1]
    assert watchdog.examine(61, Examined([], [], [])) == []  # silence is no recovery


def test_one_stall_is_one_warning_although_a_waiting_cpu_moves_on():
    watchdog = Watchdog(two_ranks())

    def look(now):
        moving = on_gpu(rank=0, idle_seconds=now, at=["train.py", now, "log", True])
        return watchdog.examine(now, Examined([moving, outside(group=GPU, rank=1)], [], []))

    assert [bool(look(now)) for now in (30, 31, 32)] == [True, False, False]


def test_a_stall_is_noted_without_a_word_before_a_short_backend_timeout():
    state = two_ranks()
    watchdog = Watchdog(state)
    state.hear(0, [{"rank": rank, "progress_count": 5, "timeout": 10} for rank in (0, 1)])
    assert not watchdog.wants_a_look(4) and watchdog.wants_a_look(5)
    seen = Examined([inside(collective(timeout=10), idle_seconds=5, rank=0), outside(rank=1)], [], [])
    finding = watchdog.examine(5, seen)[-1]
    assert (finding.stall.culprits, finding.is_news, finding.ending) == ([1], False, "")
    assert watchdog.examine(7, Examined([outside(rank=0), outside(rank=1)], [], [])) == [Recovered(7, False)]


@pytest.mark.parametrize(
    ("version", "backend", "untested"),
    [
        ("2.4.1", "gloo", None),
        ("2.14.1+cu130", "nccl", None),
        ("2.3.1", "gloo", "torch 2.3.1"),
        ("2.16.0+cu132", "nccl2", None),
        ("2.14.1", "nccl2", "nccl2 on torch 2.14.1"),
        ("2.17.0a0+git1", "nccl2", "torch 2.17.0a0+git1"),
        ("2.5.1", "nccl", "nccl on torch 2.5.1"),
        ("2.9.1", "mpi", "mpi on torch 2.9.1"),
    ],
)
def test_an_untested_torch_is_said_once_in_a_run(version, backend, untested):
    told, said = set(), []
    for _attempt in range(2):
        state = two_ranks()
        state.hear(
            0,
            [
                {"rank": r, "progress_count": 1, "torch_version": version, "backends": [backend]}
                for r in (0, 1)
            ],
        )
        said += Watchdog(state, told).tick(1)
    assert said == [Blind("untested", untested, [0, 1])] * bool(untested)


@pytest.mark.parametrize(
    ("ranks", "warning", "timeout", "seconds"),
    [
        (8, 30, None, 1),
        (1024, 30, None, 1),
        (1025, 30, None, 2),
        (65536, 30, None, 4),
        (4096, 30, 5, 3),
        (4096, 1, 60, 1),
    ],
)
def test_a_large_jobs_statuses_are_rarer_but_within_the_stall_warning(ranks, warning, timeout, seconds):
    assert status_interval(ranks, Began(0, warning, timeout, [], {})) == seconds


def test_a_thinned_feed_loses_no_timing_and_holds_back_nothing_urgent():
    feed = StatusFeed(4)
    statuses = [{"steps": n, "timings": [n], "torch_version": "2", "unwinding": n == 10} for n in range(15)]
    statuses[12]["timeout"] = statuses[13]["timeout"] = statuses[14]["timeout"] = 60
    sent = list(filter(None, map(feed.take, statuses)))
    assert [(each["steps"], is_whole(each)) for each in sent] == [
        (0, True),
        (4, False),
        (8, False),
        (10, False),
        (12, True),
    ]
    assert [timing for each in sent for timing in each["timings"]] == list(range(13))


def test_a_record_is_checked_although_one_like_it_came_before():
    frame = ["train.py", 3, "main", True]
    for stack, expected in [([frame], 3), ([[*frame[:1], 4, *frame[2:]]], 4), ([frame], 3)]:
        assert checked.read(RankSnapshot, {"later": 1, "stack": stack}).stack[0].line == expected
    for stack in ([["train.py", "3", "main", True]], [frame[:2]], "text"):
        assert checked.read_or_none(RankSnapshot, {"later": 1, "stack": stack}) is None
