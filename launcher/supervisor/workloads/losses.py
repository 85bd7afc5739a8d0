"""Going on without a host. Its tasks count as lost only when they must have ended, so that none runs twice at once."""

from typing import TYPE_CHECKING

from launcher import protocol as p
from launcher import wording
from launcher.common.timing import SWEEP_MARGIN, silence_limit
from launcher.diagnosis.events import HostLost, TaskLost
from launcher.hosts.host_state import HostState
from launcher.hosts.link import Link
from launcher.hosts.pool import HostPool
from launcher.supervisor.workloads.task_jobs import TaskJobs

if TYPE_CHECKING:
    from launcher.supervisor.attempt import Attempt


class Losses:
    def __init__(self, pool: HostPool) -> None:
        self._pool = pool
        self._ends_by_itself: dict[int, bool] = {}
        """For each host that is out."""

    def check(self, attempt: "Attempt", agents_may_finish: bool, jobs: TaskJobs | None) -> None:
        """An agent that is cut off ends its tasks because it misses a neighbour, and it misses none that finished."""
        state = attempt.state
        for host, event in state.out.items():
            link = attempt.links[host]
            ranks = [rank for rank in state.plan.ranks_on(host) if rank in state.tasks.running]
            if host not in self._ends_by_itself:
                self._ends_by_itself[host] = not agents_may_finish or not isinstance(event.what, HostLost)
                self._take_out(attempt, link, [state.tasks.running[rank] for rank in ranks])
            if jobs:
                jobs.abandon(attempt, ranks)
            elif ranks and (is_over := self._are_over(attempt, link, event.time)) is not None:
                for rank in ranks:
                    attempt.note(link, TaskLost(rank, is_over))

    def _take_out(self, attempt: "Attempt", link: Link, tasks: list[int]) -> None:
        for each in attempt.links:
            each.send(p.Forget(link.index))
        what = attempt.state.out[link.index].what
        reason = what.reason if isinstance(what, HostLost) else "its agent has ended, as at a shutdown"
        cost = (
            f"That costs {'task' if len(tasks) == 1 else 'tasks'} {wording.spans(tasks)}. " if tasks else ""
        )
        self._pool.say(f"lost {link.host.label}: {reason}\n  {cost}The other hosts go on.", "warning")

    def _are_over(self, attempt: "Attempt", link: Link, since: float) -> bool | None:
        """Whether the host's tasks are certain to have ended; None while waiting may yet tell."""
        if swept := attempt.state.sweeps.get(link.index):
            return not swept.survivors
        options = self._pool.options
        ending = options.grace + SWEEP_MARGIN
        if attempt.now() < since + ending or link.silence < silence_limit(options.peer_timeout) + ending:
            return None
        return self._ends_by_itself[link.index] and link.state is not HostState.DEAD
