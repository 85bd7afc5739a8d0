"""What is known about one attempt, folded from its events."""

from dataclasses import dataclass, field
from typing import Any

from launcher import wording
from launcher.common import protocol as p
from launcher.planning.model import Plan
from launcher.watch import events as e

# An agent that ends for another reason only follows what happened elsewhere.
_ENDINGS_THAT_ARE_CAUSES = (
    "stream-closed",
    "keeper-died",
    "terminated",
    "cut-off",
    "launcher-timeout",
    "launcher-silent",
)
_PROMPTLY = 0.5


def shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


@dataclass
class RankFacts:
    pid: int | None = None
    started: float | None = None
    raised: dict[str, Any] | None = None
    exit: p.Exited | None = None
    exited: float | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    """Steps and waiting, as last reported."""

    @property
    def exit_code(self) -> int | None:
        """As a shell would show it."""
        return None if self.exit is None else shell_code(self.exit.code)

    def exited_promptly(self, stopping: float | None) -> bool:
        return self.exited is not None and self.exited <= (stopping or self.exited) + _PROMPTLY


class Ledger:
    def __init__(self, plan: Plan, began: e.Event) -> None:
        assert isinstance(began.what, e.Began)
        self.plan = plan
        self.settings = began.what
        self.began = self.latest = began.time
        self.ranks = [RankFacts() for _ in plan.workers]
        self.statuses: dict[int, dict[str, Any]] = {}
        """The running ranks' latest. They come with the beats, and are not recorded one by one."""
        self.causes: list[e.Event] = []
        """Whatever could have ended the attempt, in the order in which the launcher heard of it."""
        self.examined = e.Examined([], [], [])
        self.examined_at_failure = False
        self.stall: e.Stalled | None = None
        self.slow: list[e.Slow] = []
        self.stopping: float | None = None
        self.sweeps: dict[int, p.Swept] = {}
        self.unchecked: set[int] = set()
        self.tasks: list[tuple[int, RankFacts]] = []
        """Those that were handed out, each with its rank."""
        self.starts = self.exits = 0

    def hear(self, now: float, statuses: list[dict[str, Any]]) -> None:
        for status in statuses:
            facts = self.ranks[status["rank"]]
            if facts.exit is None:
                status["changed"] = now - status["quiet"]
                facts.figures = self.statuses[status["rank"]] = status

    def apply(self, event: e.Event) -> None:
        what = event.what
        self.latest = event.time
        if self._is_cause(event):
            self.causes.append(event)
        if isinstance(what, p.Started):
            for rank, pid in what.pids:
                self.ranks[rank].pid, self.ranks[rank].started = pid, event.time
                self.starts += 1
        elif isinstance(what, e.Assigned):
            self.ranks[what.rank] = RankFacts(started=event.time)
            self.tasks.append((what.rank, self.ranks[what.rank]))
        elif isinstance(what, p.Raised):
            self.ranks[what.rank].raised = what.error
        elif isinstance(what, p.Exited):
            facts = self.ranks[what.rank]
            facts.exit, facts.exited = what, event.time
            facts.figures = facts.figures | what.evidence.get("last", {})
            self.statuses.pop(what.rank, None)
            self.exits += 1
        elif isinstance(what, e.Progress):
            for rank, figures in what.ranks:
                self.ranks[rank].figures = self.ranks[rank].figures | figures
        elif isinstance(what, e.Examined):
            self.examined, self.examined_at_failure = what, bool(self.causes)
        elif isinstance(what, e.Stalled | e.Recovered):
            self.stall = what if isinstance(what, e.Stalled) else None
        elif isinstance(what, e.Slow):
            self.slow.append(what)
        elif isinstance(what, p.Swept) and event.host is not None:
            self.sweeps[event.host] = what
            self.unchecked.discard(event.host)
        elif isinstance(what, e.Unchecked) and event.host is not None:
            self.unchecked.add(event.host)
        elif isinstance(what, e.Stopping):
            self.stopping = event.time

    @property
    def has_started(self) -> bool:
        return self.starts >= min(len(self.ranks), len(self.settings.tasks or self.ranks))

    @property
    def all_exited(self) -> bool:
        return self.exits == len(self.settings.tasks or self.ranks)

    @property
    def took(self) -> str:
        return wording.duration(max(facts.exited or self.began for facts in self.ranks) - self.began)

    def is_busy(self, rank: int) -> bool:
        return self.ranks[rank].started is not None and self.ranks[rank].exit is None

    def has_finished(self, host: int) -> bool:
        """Losing such a host costs the job nothing."""
        if self.settings.tasks:
            return len(self.tasks) == len(self.settings.tasks) and not any(
                map(self.is_busy, self.plan.ranks_on(host))
            )
        exits = [self.ranks[rank].exit for rank in self.plan.ranks_on(host)]
        return all(each and each.code == 0 and not each.asked for each in exits)

    def last_words(self, rank: int) -> dict[str, Any]:
        exit = self.ranks[rank].exit
        last: dict[str, Any] = exit.evidence.get("last", {}) if exit else {}
        return last

    def snapshots(
        self, seen: e.Examined, now: float, longest_quiet: float = 1e12
    ) -> dict[int, dict[str, Any]]:
        """Those of the living ranks, and the last words of those that exited by themselves."""
        found = {
            each["rank"]: {**each, "quiet": min(each.get("quiet", 0), longest_quiet)}
            for each in seen.snapshots
        }
        for rank, facts in enumerate(self.ranks):
            if facts.exit and facts.exited is not None and not facts.exit.asked:
                ended: dict[str, Any] = {
                    "exited": now - facts.exited,
                    "code": facts.exit.code,
                    "pid": facts.pid,
                    "operations": [],
                }
                last = self.last_words(rank)
                found[rank] = {**last, **ended, "source": "ended" if "stack" in last else "none"}
        return found

    def _is_cause(self, event: e.Event) -> bool:
        what = event.what
        if isinstance(what, p.Exited):
            return bool(what.code) and not what.asked and not self.settings.tasks
        if isinstance(what, p.Raised):
            return not self.settings.tasks
        if isinstance(what, e.Stalled):
            return bool(what.ending)
        if isinstance(what, e.Interrupted):
            return self.stopping is None
        if isinstance(what, e.HostLost) or (
            isinstance(what, p.Ending) and what.reason in _ENDINGS_THAT_ARE_CAUSES
        ):
            return event.host is not None and not self.has_finished(event.host)
        return False
