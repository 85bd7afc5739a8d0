"""`launch explain`."""

from launcher import wording
from launcher.cli import terminal
from launcher.cli.parser import Parser
from launcher.diagnosis.dumps import diagnose_dumps
from launcher.record.dumpfiles import DumpSet, read_dumps
from launcher.render.stall import describe_situation, describe_stacks, describe_stall

_MOST_FILES_NAMED = 10


def main(words: list[str]) -> int:
    parser = Parser(
        "launch explain",
        "Explain a hang from torch's flight-recorder dumps, from any launcher's job.",
        usage="launch explain PATH... [--json]",
    )
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="dumps whose names end in their rank, or a folder"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parsed = parser.parse_intermixed_args(words)
    found = read_dumps(parsed.paths)
    stall, snapshots = diagnose_dumps(found.dumps, found.world_size)
    if stall:
        verdict = describe_stall(describe_situation(stall, snapshots, None), seconds=None)
    else:
        verdict = _no_stall(found)
    summary = "\n  ".join([verdict, *_gaps(found, bool(stall and stall.culprits))])
    if parsed.json:
        terminal.show_json(
            {
                "culprits": stall.culprits if stall else [],
                "summary": summary,
                "world_size": found.world_size,
                "missing": found.missing,
                "unreadable": [each._asdict() for each in found.unreadable],
            }
        )
    else:
        terminal.show("\n".join(filter(None, [summary, describe_stacks(stall, snapshots) if stall else ""])))
    return 0


def _no_stall(found: DumpSet) -> str:
    dumps = wording.count(len(found.dumps), "dump")
    if not any(dump.issued or dump.by_status for dump in found.dumps.values()):
        remedy = "Up to torch 2.10, the recorder is off unless you set TORCH_NCCL_TRACE_BUFFER_SIZE=2000."
        return f"no operation is recorded in {dumps}\n  {remedy}"
    return f"no rank waits for another in {dumps}"


def _gaps(found: DumpSet, has_culprit: bool) -> list[str]:
    lines = []
    if found.missing:
        lines = [f"There is no dump of {wording.ranks(found.missing)}."]
    if not has_culprit and not any(dump.world_size for dump in found.dumps.values()):
        lines.append(
            f"These dumps do not say how many ranks there were. Any after {found.world_size - 1} are missing."
        )
    for rank, path, reason in found.unreadable[:_MOST_FILES_NAMED]:
        lines.append(f"{path} (rank {rank}) was left out: {reason}.")
    if rest := found.unreadable[_MOST_FILES_NAMED:]:
        lines.append(f"Those of {wording.ranks(each.rank for each in rest)} were left out too.")
    return lines
