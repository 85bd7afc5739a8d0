"""The aligned rows in which a report says who does what."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from launcher import wording
from launcher.diagnosis.evidence import UNHEARD, Snapshots
from launcher.diagnosis.roster import Roster
from launcher.render import stacks
from launcher.render.table import line, width_of

_MOST_ROWS = 5
_ROLE_WIDTH = 8


class Row(NamedTuple):
    """Some ranks, their part in a failure or a stall, and what they do."""

    role: str
    who: str
    what: str


def culprits_first(texts: Mapping[int, str], culprits: Collection[int]) -> list[Row]:
    """Makes one row for the ranks that share a text. The culprits' rows come first, and say that they differ."""
    named = set(culprits)
    differing = stacks.group_by({rank: text for rank, text in texts.items() if rank in named})
    waiting = stacks.group_by({rank: text for rank, text in texts.items() if rank not in named})
    return [
        *(Row("differs", wording.ranks(ranks), text) for text, ranks in differing),
        *(Row("waiting", wording.ranks(ranks), text) for text, ranks in waiting),
    ]


def at_most(rows: list[Row]) -> list[Row]:
    if len(rows) <= _MOST_ROWS:
        return rows
    return [*rows[:_MOST_ROWS], Row("", "", f"and {len(rows) - _MOST_ROWS} more")]


def aligned(rows: Sequence[Row]) -> list[str]:
    width = max((width_of(row.who) for row in rows), default=0)
    return [line(row, (_ROLE_WIDTH, width, 0), gap=" ") for row in rows]


def located(role: str, ranks: Sequence[int], what: str, snapshots: Snapshots, roster: Roster | None) -> Row:
    """Makes a row that also names the ranks' hosts, and for a single rank its GPU and pid."""
    if roster and len(ranks) == 1:
        what = f"{stacks.whereabouts(roster, ranks[0], snapshots.get(ranks[0], UNHEARD).pid)}: {what}"
    elif roster:
        hosts = dict.fromkeys(roster.host_name(rank) for rank in ranks)
        what = f"{wording.some(list(hosts), 3)}: {what}"
    return Row(role, wording.ranks(ranks), what)
