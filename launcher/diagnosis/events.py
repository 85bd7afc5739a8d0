"""What the watchdog is told: agents' messages, and these of the launcher's own. The journal keeps them."""

from typing import Any, NamedTuple

from launcher import protocol
from launcher.common.reports import Snapshot

Message = protocol.Message | tuple[Any, ...]
"""An agent's message, or one of the records below."""


class Began(NamedTuple):
    attempt: int
    stall_warning: float
    stall_timeout: float | None
    tasks: list[list[str]]
    """Each independent task's arguments; none for a group."""
    plan: dict[str, Any]
    """A spare may have changed it since the attempt before."""
    progress_timeout: float | None = None
    retries: int = 0
    skipped: list[int] = []  # noqa: RUF012
    """The tasks that `launch retry` leaves out."""
    final_codes: list[int] = []  # noqa: RUF012
    """The exit codes after which a task is not tried again."""
    addresses: list[list[str]] = []  # noqa: RUF012
    """Each host's names and addresses, by which an error may speak of it."""


class Assigned(NamedTuple):
    task: int
    rank: int
    tries: int = 0
    """How often it has been started before."""
    partners: list[int] = []  # noqa: RUF012
    """Under --gpus-per-task, the further ranks whose devices it takes."""


class TaskLost(NamedTuple):
    """This rank's task will never report its end, since its host is gone."""

    rank: int
    is_over: bool
    """Whether it is certain to run no more."""


class Interrupted(NamedTuple):
    signum: int
    by: str = ""
    """Who asked, if it was no real signal."""
    exit_code: int | None = None
    """In place of the signal's own."""

    @property
    def code(self) -> int:
        return 128 + self.signum if self.exit_code is None else self.exit_code


class HostLost(NamedTuple):
    reason: str


class Stopping(NamedTuple):
    """The launcher has told the agents to stop. What happens from here on is no cause."""


class Unchecked(NamedTuple):
    """Nobody could confirm that the host is clean."""


class Examined(NamedTuple):
    """A look at every worker."""

    snapshots: list[Snapshot]
    """As the agents sent them. `AttemptState` checks them, and hands out typed ones."""
    gpus: list[protocol.Gpu]
    have_module: list[int]
    """The hosts that have the module which a failed rank could not import."""
    clues: list[tuple[int, dict[str, Any]]] = []  # noqa: RUF012
    """Each host's answers about the things that a failed rank's error names."""


class Stalled(NamedTuple):
    text: str
    details: str
    """The stacks and the outlook; empty if the user is not warned of it now."""
    culprits: list[int]
    ending: str
    """Why the job is ended for it; empty for a mere warning."""
    timeout: float | None = None
    """After which the backend gives up."""
    seconds: float = 0.0
    """For how long it had lasted."""
    ended_by: str = ""
    """The rule that `ending` puts into words: proof, timeout or progress. Early releases did not record it."""


class Unwinding(NamedTuple):
    """The rank's exception is held back by `destroy_process_group`, and the job is ended for it."""

    rank: int


class Blind(NamedTuple):
    reason: str
    detail: str
    ranks: list[int]


class Ungrouped(NamedTuple):
    """These ranks take optimizer steps, or spawn processes, without having joined any group."""

    ranks: list[int]
    framework: str


class Recovered(NamedTuple):
    seconds: float
    announced: bool = True


class Slow(NamedTuple):
    rank: int
    share: float
    """Of the others' time, spent waiting for it."""
    step_seconds: float | None
    line: list[Any] | None
    """File, line and function."""
    lags: list[float]
    on_gpu: bool = False
    """If so, `share` is of its own time, in which it was late: how long the others wait is not measured."""


class Drag(NamedTuple):
    """Any other finding about the job's speed, or about room that is running out."""

    kind: str
    text: str
    ranks: list[int]
    """None are named where it is the whole job's."""
    share: float | None
    """Of the job's time, which it costs."""
    line: list[Any] | None
    seconds_left: float | None = None


class Progress(NamedTuple):
    """Recorded now and then, for the report on a run whose launcher is killed."""

    ranks: list[list[Any]]


class Overheard(NamedTuple):
    """A neighbour told that this host, which the launcher cannot hear, is ending its workers."""

    reason: str
    lost: list[int]


class TakenOver(NamedTuple):
    """A launcher on that machine has become the run's supervisor, and has read this attempt from the hosts."""

    launcher_host: str


class Event(NamedTuple):
    time: float
    """When the launcher learnt of it, in seconds for which that has been awake. Decisions go by this."""
    host: int | None
    what: Message
    elapsed: float | None = None
    """When it happened, in real seconds since the run began. Durations in reports go by this."""
    sequence: int | None = None
    """Its number among the reports of its host's agent."""

    @property
    def happened(self) -> float:
        return self.time if self.elapsed is None else self.elapsed
