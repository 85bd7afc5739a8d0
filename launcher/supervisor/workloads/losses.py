"""Going on without a host. Its tasks count as lost only when they must have ended, so that none runs twice at once."""

from launcher import protocol as p
from launcher import wording
from launcher.common.timing import TEARDOWN_MARGIN, silence_limit
from launcher.diagnosis.events import HostLost, TaskLost
from launcher.hosts.env import RunEnv
from launcher.hosts.host_state import HostState
from launcher.hosts.link import Link
from launcher.supervisor.journal import Journal
from launcher.supervisor.workloads.task_jobs import TaskJobs


class Losses:
    """Takes lost hosts out of a sweep, and settles what has become of their tasks."""

    def __init__(self, env: RunEnv, journal: Journal) -> None:
        self._env = env
        self._journal = journal
        self._ends_by_itself: dict[int, bool] = {}
        """For each host that is out."""

    def check(self, agents_may_finish: bool, jobs: TaskJobs | None) -> None:
        """An agent that is cut off ends its tasks because it misses a neighbour, and it misses none that finished."""
        state = self._journal.state
        for host, event in state.out.items():
            link = self._journal.links[host]
            workers = [worker for worker in state.plan.workers_on(host) if worker in state.tasks.running]
            if host not in self._ends_by_itself:
                self._ends_by_itself[host] = not agents_may_finish or not isinstance(event.what, HostLost)
                self._take_out(link, [state.tasks.running[worker] for worker in workers])
            if jobs:
                jobs.abandon(workers)
            elif workers and (is_over := self._are_over(link, event.time)) is not None:
                for worker in workers:
                    self._journal.note(link, TaskLost(worker, is_over))

    def _take_out(self, link: Link, tasks: list[int]) -> None:
        for each in self._journal.links:
            each.send(p.Forget(link.index))
        what = self._journal.state.out[link.index].what
        reason = what.reason if isinstance(what, HostLost) else "its agent has ended, as at a shutdown"
        cost = ""
        if tasks:
            noun = "task" if len(tasks) == 1 else "tasks"
            cost = f"That costs {noun} {wording.spans(tasks)}. "
        self._env.say(f"lost {link.host.label}: {reason}\n  {cost}The other hosts go on.", "warning")

    def _are_over(self, link: Link, since: float) -> bool | None:
        """Whether the host's tasks are certain to have ended; None while waiting may yet tell."""
        if teardown := self._journal.state.teardowns.get(link.index):
            return not teardown.survivors
        options = self._env.options
        ending = options.grace + TEARDOWN_MARGIN
        if (
            self._env.clock.now() < since + ending
            or link.silence < silence_limit(options.peer_timeout) + ending
        ):
            return None
        return self._ends_by_itself[link.index] and link.state is not HostState.DEAD
