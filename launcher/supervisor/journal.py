"""An attempt's events: each is written to the run's folder, and folded into the attempt's state."""

from launcher import protocol as p
from launcher.diagnosis.events import Began, Event, Occurrence
from launcher.diagnosis.workload_states import state_for
from launcher.hosts.env import RunEnv
from launcher.hosts.link import Link
from launcher.hosts.pool import HostPool
from launcher.planning.model import Plan
from launcher.record.recorder import Recorder


class Journal:
    """The one way in which an attempt's state changes, so that a replay of the record gives the same state."""

    def __init__(self, env: RunEnv, recorder: Recorder, pool: HostPool, plan: Plan, began: Event) -> None:
        assert isinstance(began.what, Began)
        self.number = began.what.attempt
        self.links = list(pool.links)
        """The attempt's hosts. An event names one by its index here."""
        self._env = env
        self._recorder = recorder
        self._pool = pool
        recorder.event(began, self.number)
        self.state = state_for(plan, began)

    def note(self, link: Link | None, what: Occurrence, frame: p.Frame | None = None) -> None:
        """Records an event, and applies it. A frame says when it happened."""
        elapsed = self._env.elapsed
        sequence = None
        if link and frame:
            elapsed = link.on_our_clock(frame.at) - self._env.began
        if frame and frame.sequence:
            sequence = frame.sequence
        event = Event(self._env.clock.now(), link.index if link else None, what, elapsed, sequence)
        self._recorder.event(event, self.number)
        self.state.apply(event)
        self._pool.wake()
