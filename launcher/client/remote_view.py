"""A run as its agents show it, for the commands that look at it without being its supervisor."""

from collections.abc import Iterator
from typing import Any

from launcher import protocol as p
from launcher.diagnosis.events import Assigned, Began, Event, Message
from launcher.diagnosis.workload_states import state_for
from launcher.hosts.inspection import combined
from launcher.hosts.oneshot import Sighting
from launcher.supervisor.handover import Handover
from launcher.supervisor.services import control
from launcher.supervisor.workloads.workload import tasks_of


def query_for(run_id: str, question: str) -> p.Query:
    """The query that answers what a launcher would be asked: `status` or `stacks`."""
    return p.Query(run_id, wants_history=True, look=control.look_for(question)._asdict(), output_after=0.0)


def answer(handover: Handover, sightings: list[Sighting], question: str) -> dict[str, Any]:
    """The launcher's answer, less the findings that only a supervisor makes."""
    current = [each for each in sightings if each.found.attempt == handover.attempt]
    tasks = tasks_of(handover.spec.options, handover.plan)
    state = state_for(handover.plan, Event(0, None, Began(handover.attempt, 0, None, tasks, {})))
    looks: dict[int, p.Inspected] = {}
    tails: dict[int, bytes] = {}
    for sighting in current:
        for frame in sighting.frames:
            message = frame.message
            if isinstance(message, p.Inspected):
                looks[sighting.found.host] = message
            elif isinstance(message, p.Output):
                tails[source_of(message)] = (tails.get(source_of(message), b"") + frame.payload)[-300:]
            else:
                for what in _events(message):
                    state.apply(Event(0, sighting.found.host, what))
    seen = combined(looks)
    state.hear(0, seen.snapshots)

    def last_line(source: int) -> bytes:
        return b"".join(tails.get(source, b"").rstrip().splitlines()[-1:])

    seconds = handover.elapsed + max(each.at - each.found.began for each in current)
    about = {"seconds": round(seconds, 1), "restarts": handover.attempt, "synced": handover.synced}
    return about | control.answer_from(state, seen, question, last_line, ())


def source_of(output: p.Output) -> int:
    """The task that printed it, or else the rank."""
    return output.rank if output.task is None else output.task


def _events(message: p.Message) -> Iterator[Message]:
    if isinstance(message, p.Accepted):
        yield from (Assigned(*each) for each in message.tasks)
    else:
        yield message
