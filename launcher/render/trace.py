"""Converting one rank's trace from torch's profiler for a joint trace of all ranks, with one clock."""

from collections.abc import Iterator, Mapping
from typing import Any

Event = dict[str, Any]

_TRACKS_OF_A_RANK = 100
_THREADS_OF_A_RANK = 10_000
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset", "gpu_user_annotation")


def joint_events(trace: Mapping[str, Any], rank: int, host: str, origin: float) -> Iterator[Event]:
    """`origin` is the Unix time, on that rank's own host, at which the joint trace begins."""
    # Whole numbers, since a float that holds microseconds since 1970 has no room for their parts.
    shift = (int(trace.get("baseTimeNanoseconds", 0)) - round(origin * 1e9)) / 1000
    # The profiler's own markers have names for their tracks, and names are not what viewers expect there.
    events = [each for each in trace["traceEvents"] if isinstance(each.get("pid"), int)]
    devices = {each["pid"] for each in events if each.get("cat") in _DEVICE_WORK}
    used = dict.fromkeys(each["pid"] for each in events if each["ph"] != "M" and each["pid"] >= 0)
    tracks = {pid: (rank + 1) * _TRACKS_OF_A_RANK + n for n, pid in enumerate(used)}
    for pid, track in tracks.items():
        name = f"rank {rank} ({host})"
        if pid in devices:
            name += f" GPU {pid}"
        yield {"ph": "M", "name": "process_name", "pid": track, "args": {"name": name}}
        yield {"ph": "M", "name": "process_sort_index", "pid": track, "args": {"sort_index": track}}
    threads: dict[tuple[int, object], int] = {}
    for event in events:
        if event["pid"] not in tracks or (event["ph"] == "M" and event["name"].startswith("process_")):
            continue
        # Two hosts may well use the same numbers for threads, and for the arrows from a launch to its kernel.
        thread = threads.setdefault((event["pid"], event.get("tid")), len(threads))
        moved = event | {"pid": tracks[event["pid"]], "tid": (rank + 1) * _THREADS_OF_A_RANK + thread}
        if "id" in event:
            moved["id"] = int(event["id"]) * (1 << 16) + rank
        if event["ph"] == "M":
            moved.pop("ts", None)
        else:
            moved["ts"] = round(event["ts"] + shift, 3)
        yield moved
