"""What a rank waits for beyond its own stack, in words."""

from launcher import wording
from launcher.diagnosis.surroundings import Awaited, BlockedOn, Surroundings
from launcher.render.frames import own_frame, short

_ACTIONS = {
    "read": "reading from",
    "write": "writing to",
    "open": "opening",
    "use": "accessing",
    "lock": "waiting for the lock on",
    "connect": "connecting to",
    "accept": "waiting for a connection on",
}
_NAMELESS = {"pipe": "a pipe", "tcp": "a TCP socket", "udp": "a UDP socket", "unix": "a Unix socket"}
_NAMED = {"pipe": "its {}, a pipe", "tcp": "{} (TCP)", "udp": "{} (UDP)", "unix": "the Unix socket {}"}


def waiting_for(around: Surroundings) -> str:
    """`waiting for DataLoader worker 0 (pid 7), which is asleep in f (x.py:3)`, `opening /x`, or nothing."""
    if around.awaited is None:
        return blocked_on(around.blocked_on)
    text = ", which is ".join(map(wait_for, around.chain))
    state = around.awaited.activity
    if frame := own_frame(around.awaited.stack):
        state = f"{state} in {short(frame)}".lstrip()
    state = ", ".join(filter(None, [state, blocked_on(around.awaited.blocked_on)]))
    return f"{text}, which is {state}" if state else text


def wait_for(link: Awaited) -> str:
    text = f"waiting for {one_line(link.name)}"
    if link.is_guess:
        text = f"probably {text}"
    if link.pid:
        text += f" (pid {link.pid})"
    if link.has_others:
        text += " among others"
    return text


def blocked_on(what: BlockedOn | None) -> str:
    if what is None:
        return ""
    name = _NAMELESS.get(what.kind, "a file")
    if what.name:
        name = _NAMED.get(what.kind, "{}").format(one_line(what.name))
    text = f"{_ACTIONS.get(what.action, 'waiting on')} {name or 'a file'}"
    if what.holder_rank is not None:
        return f"{text}, which rank {what.holder_rank} holds"
    if what.holder_pid:
        return f"{text}, which `{one_line(what.holder_command)}` (pid {what.holder_pid}) holds"
    return text


def one_line(name: str) -> str:
    return wording.printable(name).replace("\n", "\ufffd")
