"""`launch explain` on made-up, damaged and false dumps. tests/torches has those that torch writes."""

import json
import os
import pickle

import pytest
from support.marks import repeat

from launcher.record.dumpfiles import MAX_BYTES

GROUPS = {"0": [0, 1, 2, 3], "1": [0, 1], "2": [2, 3]}


def dump(rank, *pending, done=()):
    """With only active entries. Each of `pending` is a group's name, an operation and its number."""
    own = [name for name, members in GROUPS.items() if rank in members]
    last = {
        name: max([dict(done).get(name, 0), *(seq for group, _, seq in pending if group == name)])
        for name in own
    }
    first = {
        name: min([last[name] + 1, *(seq for group, _, seq in pending if group == name)]) for name in own
    }
    entries = [
        {
            "record_id": 900 + number,
            "pg_id": own.index(group),
            "process_group": (group, "default_pg" if group == "0" else "tp"),
            "profiling_name": f"nccl:{op}",
            "collective_seq_id": seq,
            "p2p_seq_id": 0,
            "is_p2p": False,
            "state": "scheduled",
            "retired": False,
        }
        for number, (group, op, seq) in enumerate(pending)
    ]
    return {
        "version": "2.10",
        "pg_config": {name: {"name": name, "ranks": str(GROUPS[name])} for name in own},
        "pg_status": {
            str(number): {
                "last_enqueued_collective": last[name],
                "last_completed_collective": first[name] - 1,
            }
            for number, name in enumerate(own)
        },
        "entries": entries,
    }


def write(box, dumps):
    for rank, each in enumerate(dumps):
        if each is not None:
            box.write(f"dumps/trace_{rank}", each if isinstance(each, bytes) else pickle.dumps(each, 2))


def waiting(rank):
    return dump(rank, ("0", "_all_gather_base", 8))


def test_a_device_that_completed_less_than_its_peers_is_the_culprit(box):
    later = [("0", "all_reduce", 8), ("0", "all_reduce", 9)]
    behind = dump(3, ("2", "all_to_all", 20), ("2", "all_to_all", 21), *later)
    write(box, [dump(0, *later), dump(1, *later), dump(2, ("2", "all_to_all", 21), *later), behind])
    report = box.run("explain", "dumps", "--json").json
    assert report["culprits"] == [3] and (report["missing"], report["unreadable"]) == ([], [])
    assert report["summary"].startswith(
        'stalled in all_to_all (collective 21 of the group of ranks 2-3 "tp")'
    )
    assert box.run("explain", *(f"dumps/trace_{rank}" for rank in range(4))).out == report["summary"] + "\n"


def test_a_rank_without_entries_may_be_late_or_done(box):
    write(box, [waiting(0), waiting(1), dump(2, done={"0": 7}), waiting(3)])
    assert box.run("explain", "dumps", "--json").json["culprits"] == [2]
    write(box, [waiting(0), dump(1, done={"0": 8}), dump(2, done={"0": 8}), dump(3, done={"0": 8})])
    assert "behind   rank 0" in box.run("explain", "dumps").out


def test_missing_and_damaged_dumps_are_named(box):
    write(box, [waiting(0), pickle.dumps(waiting(1), 2)[:-40], dump(2, done={"0": 7}), None])
    box.write("dumps/checkpoint_5000", b"PK")
    report = box.run("explain", "dumps", "--json").json
    assert (report["culprits"], report["missing"], report["world_size"]) == ([2], [3], 4)
    assert [(each["rank"], each["path"]) for each in report["unreadable"]] == [(1, "dumps/trace_1")]
    assert (
        "no dump of rank 3" in report["summary"]
        and "trace_1 (rank 1) was left out: it is cut off" in report["summary"]
    )


def test_the_one_rank_without_a_dump_is_a_guess(box):
    write(box, [waiting(0), waiting(1), waiting(2)])
    report = box.run("explain", "dumps", "--json").json
    assert report["culprits"] == [3] and "That is a guess" in report["summary"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(box, encoding):
    for rank in range(4):
        text = json.dumps(dump(2, done={"0": 7}) if rank == 2 else waiting(rank), indent=1).replace(
            "\n", "\r\n"
        )
        box.write(f"rank-{rank:02}.JSON", text.encode(encoding))
    assert box.run("explain", "--json", ".").json["culprits"] == [2]


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (pickle.dumps(RunsCode()), "a pickle that contains code"),
        (b"", "it is empty"),
        (b"Traceback (most recent call last):", "neither a pickle nor JSON"),
        (b"[" * 100_000, "neither a pickle nor JSON"),
        (b'{"loss": 1}', "not a flight-recorder dump"),
        (pickle.dumps([1, 2]), "not a flight-recorder dump"),
        (json.dumps(waiting(0)).replace("8", '"eight"').encode(), "not a flight-recorder dump"),
        (json.dumps(waiting(0)).replace("[0, 1]", "[0, 99999999999]").encode(), "not a flight-recorder dump"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_dump_is_refused(box, content, reason):
    write(box, [content])
    launch = box.run("explain", "dumps", expect=2)
    assert reason in launch.err and "Traceback" not in launch.err and not (box.work / "ran").exists()


def shared_many_times():
    """A pickle of 1 MB that stands for 50."""
    bulky = waiting(0)
    bulky["entries"][0]["frames"] = [{"name": "f" * 1_000_000, "filename": "/a.py", "line": 1}] * 50
    return pickle.dumps(bulky)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\x80\x04})" + b"\x85" * 1_000_000 + b"K\x01s.", id="a key that overflows the stack"),
        pytest.param(b"\x80\x04})" + b"2\x86" * 60 + b"K\x01s.", id="a key that takes years to hash"),
        repeat(shared_many_times(), id="one value many times"),
        repeat(json.dumps(waiting(0)).replace("8", "1e999").encode(), id="an endless number"),
    ],
)
def test_a_dump_that_would_crash_or_hang_its_reader_costs_only_itself(box, content):
    write(box, [content, waiting(1), dump(2, done={"0": 7}), waiting(3)])
    report = box.run("explain", "dumps", "--json").json
    assert report["culprits"] == [2] and [each["rank"] for each in report["unreadable"]] == [0]


def test_paths_that_cannot_be_used(box):
    write(box, [waiting(0)])
    box.write("other/nccl_0", pickle.dumps(waiting(0)))
    box.write("trace", pickle.dumps(waiting(0)))
    os.mkfifo(box.work / "fifo_1")
    os.truncate(box.write("huge_1", b""), MAX_BYTES + 1)
    for paths, words in [
        (["dumps", "other"], "both dumps of rank 0"),
        (["trace"], "does not end in a rank"),
        (["absent_0"], "No such file"),
        (["fifo_1"], "not a plain file"),
        (["huge_1"], "larger than the limit of 256 MiB"),
        ([], "required: PATH"),
    ]:
        assert words in box.run("explain", *paths, expect=2).err
    assert "all_gather" in box.run("explain", "dumps", "dumps/trace_0").out


def test_the_rank_with_the_odd_tensor_is_found_in_dumps_too(box):
    dumps = [dump(rank, ("0", "all_reduce", 8)) for rank in range(4)]
    for rank, each in enumerate(dumps):
        each["entries"][0] |= {"input_sizes": [[5 if rank == 1 else 4]], "input_dtypes": ["BFloat16"]}
    write(box, dumps)
    answer = box.run("explain", "dumps", "--json").json
    assert answer["culprits"] == [1] and "calling all_reduce on bfloat16 [5]" in answer["summary"]
