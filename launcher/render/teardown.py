"""What is worth saying about a teardown."""

from launcher import wording
from launcher.diagnosis.attempt_state import AttemptState
from launcher.protocol import ProcessInfo

_NOTES = {
    "leftovers": "had to be stopped, still running at the end of the grace period after the workers finished",
    "forced": "killed with SIGKILL, after failing to exit in time",
    "survivors": "STILL RUNNING after SIGKILL (stuck in a driver or on a file system?)",
}


def is_clean(state: AttemptState) -> bool:
    """Whether every host is known to have nothing left."""
    if state.tasks.may_have_left_any:
        return False
    return len(state.teardowns) == len(state.plan.hosts) and not any(
        s.survivors for s in state.teardowns.values()
    )


def teardown_notes(state: AttemptState, run_id: str) -> list[str]:
    notes = []
    for field, text in _NOTES.items():
        found = [
            (host, each)
            for host, teardown in sorted(state.teardowns.items())
            for each in getattr(teardown, field)
        ]
        if found:
            lines = [f"{wording.count(len(found), 'process', 'processes')} {text}:"]
            lines += [_describe(state.plan.hosts[host].label, each) for host, each in found[:3]]
            if len(found) > 3:
                lines.append(f"and {len(found) - 3} more")
            notes.append("\n  ".join(lines))
    if state.unchecked:
        names = wording.some([state.plan.hosts[host].label for host in sorted(state.unchecked)])
        notes.append(f"could not check {names} for leftovers. When it is back: launch cleanup {run_id}")
    return notes


def _describe(host: str, process: ProcessInfo) -> str:
    rank = "" if process["rank"] is None else f", rank {process['rank']}"
    return f"{host}, pid {process['pid']}{rank}: {wording.clip(' '.join(process['command'].split()), 70)}"
