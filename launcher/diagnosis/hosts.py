"""Telling a lost host from a launcher that has lost its own connection."""

from collections.abc import Sequence
from typing import NamedTuple

from launcher.common.timing import hearing_window, silence_limit


class Hearing(NamedTuple):
    """What the launcher has heard from one host, and what that host has heard from its neighbours."""

    silence: float
    """For how long the launcher has not heard this host."""
    peers: Sequence[tuple[int, float]]
    """Its neighbours' silences, as of its last beat."""


def lost_hosts(hosts: Sequence[Hearing], peer_timeout: float) -> list[int]:
    """Those that neither the launcher nor any witness has heard. Without a witness nobody is lost."""
    limit = silence_limit(peer_timeout)
    suspects: dict[int, list[float]] = {
        index: [] for index, host in enumerate(hosts) if host.silence >= limit
    }
    if not suspects:
        return []
    for witness in hosts:
        if witness.silence < hearing_window(peer_timeout):
            for peer, silence in witness.peers:
                suspects.get(peer, []).append(silence + min(witness.silence, 1.0))
    return [index for index, silences in suspects.items() if silences and min(silences) >= limit]


def neighbours(index: int, hosts: int) -> list[int]:
    """Two on either side of a ring, so that every cut through the job has witnesses."""
    return sorted({(index + step) % hosts for step in (-2, -1, 1, 2)} - {index})
