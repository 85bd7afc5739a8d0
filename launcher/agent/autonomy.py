"""When an agent that cannot hear the launcher ends its workers by itself."""

from __future__ import annotations

from typing import NamedTuple

from launcher.common.timing import hearing_window, silence_limit


class Situation(NamedTuple):
    """What an agent knows of its launcher, its workers and its peers when it decides."""

    launcher_silence: float
    started: bool
    running: bool
    failed: bool
    peer_is_ending: bool
    lost_peers: list[int]
    launcher_has_died: bool = False
    """Its stream has closed, and a peer has had proof of its death."""
    is_past_time_limit: bool = False


def reason_to_end(situation: Situation, peer_timeout: float, launcher_timeout: float) -> str | None:
    """Why the agent must end its workers now, if it must.

    While the launcher is heard, it decides. A silent one may just be a sleeping laptop.
    """
    if situation.launcher_has_died:
        return "stream-closed"
    silence = situation.launcher_silence
    if silence < hearing_window(peer_timeout):
        return None
    if silence >= max(launcher_timeout, hearing_window(peer_timeout)):
        return "launcher-timeout"
    if situation.is_past_time_limit and situation.running:
        return "time-limit"
    if situation.failed:
        return "worker-failed"
    if situation.peer_is_ending and situation.running:
        return "peer-ended"
    if silence < silence_limit(peer_timeout):
        return None
    if not situation.started:
        return "launcher-silent"
    if not situation.running:
        return "finished"
    if situation.lost_peers:
        return "cut-off"
    return None
