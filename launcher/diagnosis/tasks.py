"""Which independent task is next, and on which workers."""

from collections import Counter
from collections.abc import Container
from itertools import islice

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.events import Assigned


def assignments(state: AttemptState, barred: Container[int], size: int = 1) -> list[Assigned]:
    """The waiting tasks that idle workers can take now, `size` of one host for each. `barred` workers get none."""
    book = state.tasks
    if not (waiting := list(islice(book.waiting, len(state.workers)))):
        return []
    groups = _single_workers(state, barred, len(waiting)) if size == 1 else _groups(state, barred, size)
    return [
        Assigned(task, workers[0], book.tries_of(task), workers[1:])
        for task, workers in zip(waiting, groups, strict=False)
    ]


def _single_workers(state: AttemptState, barred: Container[int], wanted: int) -> list[list[int]]:
    """Every GPU gets one task before any gets two."""
    load = Counter((w.host_index, w.gpu) for w in state.plan.workers if state.is_busy(w.number))
    order = []
    for worker in state.plan.workers:
        if not (state.is_busy(worker.number) or worker.number in barred):
            load[worker.host_index, worker.gpu] += 1
            order.append((load[worker.host_index, worker.gpu], worker.number))
    if wanted >= len(order):  # all get one, so task N may as well go to worker N
        order = [(0, number) for _, number in order]
    return [[number] for _, number in sorted(order)]


def _groups(state: AttemptState, barred: Container[int], size: int) -> list[list[int]]:
    groups = []
    for workers in state.plan.by_host:
        idle = [each.number for each in workers if not (state.is_busy(each.number) or each.number in barred)]
        groups += [idle[first : first + size] for first in range(0, len(idle) - size + 1, size)]
    return groups
