"""A run as its agents show it, for the commands that look at it without being its supervisor."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from launcher import protocol as p
from launcher.client.status import Outline, RunStatus
from launcher.diagnosis.events import AgentEvent, Assigned, Began, Event, Occurrence
from launcher.diagnosis.workload_states import state_for
from launcher.hosts.inspection import combined
from launcher.hosts.oneshot import QueryReply
from launcher.supervisor import takeover
from launcher.supervisor.handover import Handover
from launcher.supervisor.services import looks
from launcher.supervisor.services.answers import Stacks, Status

_TAIL_BYTES = 300


@dataclass(frozen=True, kw_only=True)
class RemoteOutline(Outline):
    """A run's entry in the list of runs, as far as its hosts know it."""

    hosts: list[str]
    attended: bool | None
    """Whether an agent hears a launcher. None if the agents are of another version, and cannot say."""


def remote_outline(run_id: str, replies: list[QueryReply], handover: Handover | None) -> RemoteOutline:
    latest = max(replies, key=lambda each: each.found.epoch).found
    is_live = any(map(takeover.is_live, replies))
    outline = RemoteOutline(
        run_id=run_id,
        started=None,
        command=[],
        launcher_host=latest.launcher_host,
        launcher_pid=None,
        name=None,
        outcome="running" if is_live else "launcher-lost",
        world_size=None,
        folder=None,
        slurm_job=None,
        hosts=sorted({each.dialer.host.label for each in replies}),
        attended=None if latest.state == "other-version" else any(map(takeover.is_attended, replies)),
    )
    if handover is None:
        return outline
    command = handover.spec.options.command
    is_watched = handover.spec.options.workload_kind.ranks_are_learnt
    return replace(
        outline,
        started=handover.spec.started,
        command=[command.target, *command.args] if command else [],
        name=handover.spec.options.name,
        world_size=None if is_watched else handover.plan.world_size,
    )


class RemoteView:
    """Answers in place of a launcher, from what the agents have told. It lacks the findings of a supervisor."""

    def __init__(self, run_id: str, handover: Handover, replies: list[QueryReply]) -> None:
        self.outline = remote_outline(run_id, replies, handover)
        self._handover = handover
        self._current = [each for each in replies if each.found.attempt == handover.attempt]
        kind = handover.spec.options.workload_kind
        began = Began(
            handover.attempt, 0, None, kind.tasks(handover.plan), {}, is_watched=kind.ranks_are_learnt
        )
        self._state = state_for(handover.plan, Event(0, None, began))
        self._looks: dict[int, p.Inspected] = {}
        self._tails: dict[int, bytes] = {}
        for reply in self._current:
            for frame in reply.frames:
                self._take(reply.found.host, frame)
        self._seen = combined(self._looks)
        self._state.hear(0, self._seen.snapshots)

    @property
    def is_running(self) -> bool:
        return self.outline.outcome == "running"

    def stacks(self) -> Stacks:
        return looks.stacks_from(self._state, self._seen)

    def status(self) -> RunStatus:
        handover = self._handover
        seconds = handover.elapsed + max(each.at - each.found.began for each in self._current)
        status = Status(
            phase="running" if self.is_running else None,
            seconds=round(seconds, 1),
            synced=handover.synced,
            restarts=handover.attempt,
        )
        status = looks.with_workers(status, self._state, self._seen, self._last_line, ())
        summary = "\n".join(filter(None, [self._about_the_launcher(), status.summary]))
        return RunStatus(self.outline, replace(status, summary=summary))

    def _take(self, host: int, frame: p.Frame) -> None:
        message = frame.message
        if isinstance(message, p.Inspected):
            self._looks[host] = message
        elif isinstance(message, p.Output):
            source = source_of(message)
            self._tails[source] = (self._tails.get(source, b"") + frame.payload)[-_TAIL_BYTES:]
        else:
            for what in _events(message):
                self._state.apply(Event(0, host, what))

    def _last_line(self, source: int) -> bytes:
        return b"".join(self._tails.get(source, b"").rstrip().splitlines()[-1:])

    def _about_the_launcher(self) -> str:
        outline = self.outline
        if outline.attended:
            return f"the hosts answered; the launcher is on {outline.launcher_host}"
        if self.is_running:
            return f"the job goes on without a launcher. To take it over: launch attach {outline.run_id}"
        return f"the job has ended without a launcher. To get its verdict: launch attach {outline.run_id}"


def source_of(output: p.Output) -> int:
    """The task that printed it, or else the worker."""
    if output.task is None:
        return output.worker
    return output.task


def _events(message: p.Message) -> Iterator[Occurrence]:
    if isinstance(message, p.Accepted):
        yield from (Assigned(*each) for each in message.tasks)
    elif isinstance(message, AgentEvent):
        yield message
