"""Joining the ranks' traces of a profile into one file for Perfetto."""

import json
from typing import IO

from launcher.common import runtime
from launcher.errors import Refused
from launcher.probe.pytorch.trace import NOTE_KEY
from launcher.record.folder import RunFolder, trace_part
from launcher.render.trace import joint_events
from launcher.supervisor.services.answers import Profile


def join_traces(folder: RunFolder, profile: Profile, path: str) -> dict[int, str]:
    """Writes the file, and removes its parts from the run's folder. Returns the ranks' notes on their traces."""
    try:
        with open(path, "w", encoding="utf-8") as file:
            return _write(folder, profile, file)
    except (OSError, ValueError) as error:
        raise Refused(
            f"cannot write {path}: {error}\n  Try again, with fewer --steps or another --output."
        ) from None
    finally:
        runtime.remove(*(folder.file(trace_part(each.rank)) for each in profile.traces))


def _write(folder: RunFolder, profile: Profile, file: IO[str]) -> dict[int, str]:
    """Only one rank's trace is in memory at a time."""
    notes: dict[int, str] = {}
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    separator = "\n"
    for each in sorted(profile.traces, key=lambda each: each.rank):
        with open(folder.file(trace_part(each.rank)), encoding="utf-8", errors="replace") as part:
            trace = json.load(part, strict=False)
        if NOTE_KEY in trace:
            notes[each.rank] = trace[NOTE_KEY]
        for event in joint_events(trace, each.rank, each.host, profile.began + each.clock_lead):
            file.write(separator + json.dumps(event))
            separator = ",\n"
    file.write("\n]}\n")
    return notes
