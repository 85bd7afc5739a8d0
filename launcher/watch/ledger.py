"""What is known about one attempt, folded from its events."""

from dataclasses import dataclass

from launcher.common import protocol as p
from launcher.plan.model import Plan
from launcher.watch.events import Began, Event, HostLost, Interrupted, Stopping, Unchecked

# An agent that ends for another reason only follows what happened elsewhere.
_ENDINGS_THAT_ARE_CAUSES = (
    "stream-closed",
    "keeper-died",
    "terminated",
    "cut-off",
    "launcher-timeout",
    "launcher-silent",
)


@dataclass
class RankFacts:
    pid: int | None = None
    started: float | None = None
    exit: p.Exited | None = None
    exited: float | None = None


class Ledger:
    def __init__(self, plan: Plan, began: Event) -> None:
        assert isinstance(began.what, Began)
        self.plan = plan
        self.settings = began.what
        self.began = self.latest = began.time
        self.ranks = [RankFacts() for _ in plan.workers]
        self.causes: list[Event] = []
        """Whatever could have ended the attempt, in the order in which the launcher heard of it."""
        self.stopping: float | None = None
        self.sweeps: dict[int, p.Swept] = {}
        self.unchecked: set[int] = set()
        self.exits = 0

    def apply(self, event: Event) -> None:
        what = event.what
        self.latest = event.time
        if isinstance(what, p.Started):
            for rank, pid in what.pids:
                self.ranks[rank].pid, self.ranks[rank].started = pid, event.time
        elif isinstance(what, p.Exited):
            self.ranks[what.rank].exit, self.ranks[what.rank].exited = what, event.time
            self.exits += 1
            if what.code and not what.asked and not self.settings.independent:
                self.causes.append(event)
        elif isinstance(what, p.Swept) and event.host is not None:
            self.sweeps[event.host] = what
        elif isinstance(what, Unchecked) and event.host is not None:
            self.unchecked.add(event.host)
        elif isinstance(what, Stopping):
            self.stopping = event.time
        elif self._is_cause(event):
            self.causes.append(event)

    @property
    def all_exited(self) -> bool:
        return self.exits == len(self.ranks)

    def has_finished(self, host: int) -> bool:
        """Losing such a host costs the job nothing."""
        exits = [self.ranks[rank].exit for rank in self.plan.ranks_on(host)]
        return all(each and each.code == 0 and not each.asked for each in exits)

    def _is_cause(self, event: Event) -> bool:
        what = event.what
        if isinstance(what, Interrupted):
            return self.stopping is None
        if isinstance(what, HostLost) or (
            isinstance(what, p.Ending) and what.reason in _ENDINGS_THAT_ARE_CAUSES
        ):
            return event.host is not None and not self.has_finished(event.host)
        return False
