"""Which independent tasks wait, which run, and how the others have ended."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from launcher.diagnosis.events import Assigned, Began
from launcher.diagnosis.outcome import CUT_CODES
from launcher.diagnosis.rank_facts import RankFacts
from launcher.diagnosis.worker_facts import WorkerFacts


class Try(NamedTuple):
    """One start of a task, and what came of it."""

    assigned: Assigned
    facts: WorkerFacts
    rank_facts: RankFacts

    @property
    def exit_code(self) -> int | None:
        """Its own, or the code that stands for the way in which it was cut short."""
        return CUT_CODES.get(self.facts.cut, self.facts.exit_code)

    @property
    def has_failed(self) -> bool:
        """Being stopped, alone or with the whole run, is no failure."""
        facts = self.facts
        if facts.cut:
            return facts.cut != "stopped"
        return bool(facts.exit and facts.exit.code and not facts.exit.asked)


class TaskBook:
    """The queue of a sweep, as its events have left it."""

    def __init__(self, settings: Began) -> None:
        self.retries = settings.retries
        self._final_codes = settings.final_codes
        self.latest: dict[int, Try] = {}
        """The last try of each task that was handed out."""
        self.running: dict[int, int] = {}
        """The task of each worker."""
        self.last_on: dict[int, int] = {}
        """The same, with the workers whose task has ended."""
        self.withdrawn: set[int] = set()
        self.handed_out = 0
        self.task_size = 1
        """How many workers of one host a task takes."""
        self._waiting = dict.fromkeys(sorted(set(range(len(settings.tasks))) - set(settings.skipped)))
        self.count = len(self._waiting)
        self._uncertain: dict[int, WorkerFacts] = {}

    @property
    def waiting(self) -> Iterator[int]:
        """In their order. One that is to be tried again comes last."""
        return iter(self._waiting)

    @property
    def ended(self) -> int:
        return self.count - len(self._waiting) - len(self.running)

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self.running)

    @property
    def failed(self) -> list[int]:
        """The tasks whose last try has failed, in their order."""
        return sorted(
            task for task, last in self.latest.items() if last.has_failed and task not in self.withdrawn
        )

    @property
    def stopped(self) -> set[int]:
        """The tasks that the user has stopped, whether they ran or waited."""
        return self.withdrawn | {task for task, last in self.latest.items() if last.facts.cut == "stopped"}

    @property
    def may_start_more(self) -> bool:
        return bool(self._waiting) or any(
            self.tries_of(task) <= self.retries for task in self.running.values()
        )

    @property
    def may_have_left_any(self) -> bool:
        return any(facts.may_still_run for facts in self._uncertain.values())

    def is_waiting(self, task: int) -> bool:
        return task in self._waiting

    def is_a_job(self, worker: int) -> bool:
        """Whether the worker's task is a launch of its own, which this run's agents know nothing of."""
        return worker in self.last_on and bool(self.latest[self.last_on[worker]].assigned.partners)

    def tries_of(self, task: int) -> int:
        return self.latest[task].assigned.tries + 1 if task in self.latest else 0

    def assign(self, fresh: Try) -> None:
        """After a takeover the hosts' histories come one by one, so an earlier try may follow a later one."""
        assigned = fresh.assigned
        task = assigned.task
        worker = assigned.worker
        self.handed_out += 1
        self.task_size = 1 + len(assigned.partners)
        self.last_on[worker] = task
        if assigned.tries >= self.tries_of(task):
            if task in self.latest and self.running.get(before := self.latest[task].assigned.worker) == task:
                del self.running[before]
            self.latest[task] = fresh
            self.running[worker] = task
            self._waiting.pop(task, None)

    def withdraw(self, task: int) -> None:
        self._waiting.pop(task, None)
        self.withdrawn.add(task)

    def end(self, worker: int) -> None:
        """Called again if a lost host returns with the result."""
        task = self.last_on.get(worker)
        if task is None or self.latest[task].assigned.worker != worker:
            return
        last = self.latest[task]
        self.running.pop(worker, None)
        self._waiting.pop(task, None)
        if last.facts.may_still_run:
            self._uncertain[task] = last.facts
        elif self._deserves_another_try(task):
            self._waiting[task] = None
        if not last.facts.is_lost:
            self.latest[task] = Try(last.assigned, last.facts.slim(), last.rank_facts.slim())

    def _deserves_another_try(self, task: int) -> bool:
        last = self.latest[task]
        if not last.has_failed or task in self.withdrawn:
            return False
        return self.tries_of(task) <= self.retries and last.exit_code not in self._final_codes

    def note_teardown(self, workers: Container[int]) -> None:
        for task, facts in self._uncertain.items():
            assigned = self.latest[task].assigned
            facts.may_still_run &= assigned.worker not in workers or bool(assigned.partners)
