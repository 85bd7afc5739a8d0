"""The last words on a run, from its report."""

import re
from collections.abc import Collection, Mapping, Sequence

from launcher import wording
from launcher.results.report import Report

_QUOTE = "  | "
_FRAME = re.compile(r"  \| (\[rank\d+\]: )?  ")


def closing_words(report: Report, logs: str) -> list[tuple[str, str]]:
    """Each text with its level. The verdict comes last, where the eye is."""
    words = [(note, "warning") for note in report["notes"]]
    words += [(text, "") for text in output_places(report["synced"]) if report["ranks"]]
    words += [(describe_time(report), "")] if report["restarts"] else []
    failed = report["outcome"] not in ("succeeded", "stopped", "requeued")
    where = f"\n  logs: {logs}" if failed and report["ranks"] else ""
    return [*words, (report["summary"] + where, "error" if failed else "")]


def describe_time(report: Report) -> str:
    """The run's length, its restarts, and the share of it that went to training."""
    share = report["training_share"]
    parts = [wording.duration(report["seconds"])]
    parts += [f"with {wording.count(report['restarts'], 'restart')}"] if report["restarts"] else []
    return " ".join(parts) + ("" if share is None else f"; {share:.0%} of that went to training")


def quoted_lines(summary: str) -> list[str]:
    """What a verdict quotes of a worker's error."""
    lines = [line.removeprefix(_QUOTE) for line in summary.split("\n") if line.startswith(_QUOTE)]
    return [line for line in lines if line != "..."]


def beside_tracebacks(
    summary: str, culprits: Sequence[int], shown_by: int | None, left_out: Collection[int]
) -> str:
    """The verdict for a terminal, on which the traceback that it quotes may stand already, from rank `shown_by`."""
    lines, notes = summary.split("\n"), []
    if shown_by is not None:
        lines = _without_frames(lines)
        notes.append(
            f"Its traceback is above{'' if shown_by in culprits else f', as rank {shown_by} printed it'}."
        )
    elif quoted_lines(summary) and f"{_QUOTE}..." not in lines:
        left_out = set(left_out) - set(culprits)
    if left_out:
        whose = wording.ranks(left_out)
        many = len(left_out) > 1
        notes.append(
            f"The tracebacks of {whose} are only in the logs."
            if many
            else f"The traceback of {whose} is only in the logs."
        )
    return "\n".join([*lines, f"  {' '.join(notes)}"] if notes else lines)


def _without_frames(lines: list[str]) -> list[str]:
    """The message below the quoted frames goes too, if the headline gives it. Without a probe it does not."""
    quotes = [index for index, line in enumerate(lines) if line.startswith(_QUOTE)]
    last_frame = max((index for index in quotes if _FRAME.match(lines[index])), default=quotes[-1])
    dropped = [index for index in quotes if index <= last_frame or " raised " in lines[0]]
    return [line for index, line in enumerate(lines) if index not in dropped]


def output_places(synced: Mapping[str, str]) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for host, folder in synced.items():
        hosts.setdefault(folder, []).append(host)
    return [f"the job's files are on {wording.some(names)} in\n  {folder}" for folder, names in hosts.items()]
