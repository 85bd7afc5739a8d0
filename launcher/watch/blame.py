"""The verdict on an attempt in which workers failed."""

from collections.abc import Mapping, Sequence

from launcher import wording
from launcher.watch import stacks
from launcher.watch.explanations import explain
from launcher.watch.failure import Failure
from launcher.watch.ledger import Ledger
from launcher.watch.outcome import Verdict
from launcher.watch.stall import Snapshot

_MOST_LINES = 21  # with the closing lines, the verdict fits in the last 25
_LONGEST_LINE = 240


def blame(ledger: Ledger, found: Sequence[Failure]) -> Verdict:
    first = found[0]
    if first.is_consequence and (verdict := _blame_the_silent(ledger, found)):
        return verdict
    lines = [_headline(ledger, first)]
    frame = stacks.own_frame(first.stack)
    last_seen = first.exit and first.exit.evidence.get("last", {}).get("at")
    if frame or (last_seen and first.signum):
        lines.append(
            f"in {stacks.short(frame)}" if frame else f"last seen in {stacks.short(last_seen or ())}"
        )
    advice = explain(first, ledger)
    if first.is_consequence:
        advice.append(
            "This error speaks of a peer, but no rank shows a fault of its own. It may be the network."
        )
    closing = advice + _others(first, found[1:])
    lines += _excerpt(first, _MOST_LINES - len(lines) - len(closing)) + closing
    signature = (first.error or {}).get("message") or f"exit {first.exit_code}"
    return Verdict("failed", first.exit_code, _joined(lines), (first.rank,), first.details, signature)


def _joined(lines: Sequence[str]) -> str:
    return "\n  ".join(wording.clip(line, _LONGEST_LINE) for line in lines)


def _who(ledger: Ledger, rank: int) -> str:
    return f"rank {rank} ({stacks.whereabouts(ledger.plan, rank, ledger.ranks[rank].pid)})"


def _headline(ledger: Ledger, failure: Failure) -> str:
    who = _who(ledger, failure.rank)
    if failure.error:
        message = failure.error["message"].splitlines()[0]
        return (
            f"{who} raised {message}"
            if failure.certain
            else f"{who} probably failed first, handling {message}"
        )
    if failure.signum:
        return f"{who} was killed by {wording.signal_name(failure.signum)}"
    return f"{who} exited with code {failure.exit_code}"


def _excerpt(failure: Failure, room: int) -> list[str]:
    if failure.signum and failure.stack and not failure.error:
        lines = [f'  File "{f[0]}", line {f[1]}, in {f[2]}' for f in reversed(failure.stack[:8])]
        lines = [*failure.details.splitlines()[-3:], "Python stack (most recent call last):", *lines]
    else:
        # Progress bars, and the carets under a traceback's lines, would crowd out what matters.
        lines = [
            line.rpartition("\r")[2] for line in failure.details.rstrip().split("\n") if line.strip(" ^~\r")
        ]
        room = room if failure.error or "Traceback" in failure.details else min(room, 6)
    if len(lines) > room:
        lines = ["...", *lines[1 - max(room, 2) :]]
    return [f"| {line}" for line in lines]


def _others(first: Failure, rest: Sequence[Failure]) -> list[str]:
    def gist(failure: Failure) -> object:
        return failure.error["message"] if failure.error else failure.exit_code

    following = [each.rank for each in rest if each.is_consequence]
    alike = [each.rank for each in rest if not each.is_consequence and gist(each) == gist(first)]
    different = [
        each.rank for each in rest if not each.is_consequence and gist(each) != gist(first) and each.certain
    ]
    parts = [
        f"{wording.ranks(ranks)} {what}"
        for ranks, what in (
            (alike, "failed in the same way"),
            (following, "lost a peer and failed as a consequence"),
            (different, "failed later with other errors"),
        )
        if ranks
    ]
    return ["; ".join(parts)] if parts else []


def _blame_the_silent(ledger: Ledger, found: Sequence[Failure]) -> Verdict | None:
    """Every error speaks of a peer, so the cause is a rank that left, or never came, without an error."""
    first, failed = found[0], {failure.rank for failure in found}
    snapshots = ledger.snapshots(ledger.examined, ledger.latest)
    others = {rank: each for rank, each in snapshots.items() if rank not in failed}
    behind = [rank for rank, each in others.items() if _is_behind(each, ledger, failed)]
    gone = [
        rank
        for rank, each in others.items()
        if "exited" in each or each.get("left") or each.get("source") == "ended"
    ]
    if first.is_timeout:
        culprits, what = (
            [r for r in behind if not others[r].get("operations")],
            "never arrived, and the others timed out",
        )
    else:
        culprits, what = [r for r in gone if r in behind] or gone, "left while the others still needed it"
    if not culprits:
        return None
    snapshot = others[culprits[0]]
    state = f"exited with code {snapshot['code']}" if "exited" in snapshot else snapshot.get("activity", "")
    lines = [
        f"{_who(ledger, culprits[0])} {what}"
        + (f"; so did {wording.ranks(culprits[1:])}" if culprits[1:] else ""),
        f"{state} {stacks.place(snapshot).replace('after sys.exit ', '' if state else 'after sys.exit ')}".strip(),
    ]
    if not first.is_timeout:
        lines.append(
            "Every rank must make the same calls: look for an early return, or unequal numbers of batches."
        )
    frame = stacks.own_frame(first.stack)
    where = f" in {stacks.short(frame)}" if frame else ""
    message = first.error["message"] if first.error else first.details.strip().splitlines()[-1]
    lines.append(f"{wording.ranks(failed)} failed as a consequence{where}: {message.splitlines()[0]}")
    return Verdict("failed", first.exit_code, _joined(lines), tuple(culprits), first.details, what)


def _is_behind(snapshot: Snapshot, ledger: Ledger, failed: set[int]) -> bool:
    """Whether it had not got as far as the first of the failed ranks whose position is known."""
    reached = snapshot.get("reached")
    ahead: Mapping[str, int] = next(
        filter(None, (ledger.last_words(rank).get("reached") for rank in sorted(failed))), {}
    )
    return (
        not reached
        or not ahead
        or any(reached[group] < seq for group, seq in ahead.items() if group in reached)
    )
