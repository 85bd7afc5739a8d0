"""What lies beyond a rank's own stack: the threads, processes and files that it waits for."""

from typing import NamedTuple

from launcher.diagnosis.frames import Stack


class BlockedOn(NamedTuple):
    """The file, pipe or socket of the system call that a thread is in."""

    action: str = ""
    """read, write, open, use, lock, connect, accept, or wait where the direction is not known."""
    kind: str = "file"
    """file, pipe, tcp, udp or unix."""
    name: str = ""
    """A path, or the address of a socket's peer; for `accept`, its own."""
    holder_pid: int | None = None
    """Who has the lock, on the same host."""
    holder_rank: int | None = None
    holder_command: str = ""


class Awaited(NamedTuple):
    """A child process or a thread."""

    name: str = ""
    pid: int | None = None
    """That of the process; None for a thread of the rank itself."""
    stack: Stack = ()
    """Without the frames that a forked child has inherited. A C frame has line 0, and its library for a file."""
    activity: str = ""
    blocked_on: BlockedOn | None = None
    is_guess: bool = False
    has_others: bool = False
    """It is one of several that are waited for."""
    is_thread: bool = False
    unread: str = ""
    """Why a Python process has no stack here."""


class Surroundings(NamedTuple):
    """What a rank waits for outside its own thread, and what else runs beside it."""

    awaited: Awaited | None = None
    """Where the rank's wait ends."""
    through: tuple[Awaited, ...] = ()
    """Those in between: the rank waits for the first, and the last for `awaited`."""
    blocked_on: BlockedOn | None = None
    """The rank's own, if it waits for neither a child nor a thread."""
    others: tuple[Awaited, ...] = ()
    """For `launch stacks --all`: its other threads, and its descendants with theirs."""
    native: Stack = ()
    """For `launch stacks --native`: the rank's stack with its C frames."""
    unread: str = ""
    """Why those two are incomplete."""

    @property
    def chain(self) -> tuple[Awaited, ...]:
        return (*self.through, self.awaited) if self.awaited else ()
