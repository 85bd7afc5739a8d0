"""`launch logs` for the output that no launcher has written down here. Each host keeps its latest."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable

from launcher import protocol as p
from launcher.cli import hosts
from launcher.client.remote_view import source_of
from launcher.errors import Refused
from launcher.hosts.pool import hosts_error
from launcher.output.lines import LineAssembler
from launcher.output.relay import tagged
from launcher.record.runs import Run
from launcher.supervisor import takeover

_FOLLOW_INTERVAL = 2.0


def show_output(parsed: argparse.Namespace, run: Run | None, put: Callable[[bytes], None]) -> None:
    """Prints what the hosts hold. With a folder here, that is only what came after it."""
    target = hosts.on_hosts(parsed, run)
    shown: dict[int, float] = {}
    assemblers: dict[tuple[int, int], LineAssembler] = defaultdict(LineAssembler)
    is_first = True

    def lines_of(frame: p.Frame) -> bytes:
        output = frame.message
        assert isinstance(output, p.Output)
        if parsed.rank not in (None, output.rank) or parsed.task not in (None, output.task):
            return b""
        assembler = assemblers[source_of(output), output.stream]
        lines = assembler.feed(frame.payload) if frame.payload else assembler.finish()
        if not lines or parsed.rank is not None or parsed.task is not None:
            return lines
        return tagged(b"[%d] " % source_of(output), lines.removesuffix(b"\n") + b"\n")

    while True:
        seen = target.survey(p.Query(target.run_id, output_after=0.0))
        if run is None and is_first and not seen.sightings:
            absent = Refused(
                f"these hosts have no run {target.run_id}\n  Its logs are where its launcher was."
            )
            raise hosts_error(seen.failures, "could not be asked") if seen.failures else absent
        if is_first:
            hosts.warn_of_failures(seen)
        fresh = []
        for each in seen.sightings:
            after = shown.setdefault(each.found.agent, each.found.output_confirmed if run else 0.0)
            frames = [frame for frame in each.frames if frame.at > after]
            shown[each.found.agent] = frames[-1].at if frames else after
            fresh += [
                (frame.at - each.at, frame) for frame in frames
            ]  # hosts' clocks differ, and ages do not
        lines = b"".join(lines_of(frame) for _, frame in sorted(fresh, key=lambda aged: aged[0])).splitlines(
            True
        )
        put(
            b"".join(
                lines[max(0, len(lines) - parsed.lines) :] if is_first and parsed.lines is not None else lines
            )
        )
        if not (parsed.follow and any(map(takeover.is_live, seen.sightings))):
            return
        is_first = False
        time.sleep(_FOLLOW_INTERVAL)
