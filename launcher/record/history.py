"""Keeping a run's history in its folder."""

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.history import History
from launcher.record.folder import HISTORY
from launcher.record.recorder import Recorder

_WRITE_INTERVAL = 10.0


class HistoryKeeper:
    """Adds the ranks' figures to the run's history, and writes that to the folder now and then."""

    def __init__(self, recorder: Recorder, resumes: bool) -> None:
        """With `resumes`, it goes on with what an earlier launcher has written."""
        self._recorder = recorder
        self.history = History.from_json(recorder.folder.read(HISTORY) if resumes else None)
        self._written = 0.0

    def tick(self, elapsed: float, state: AttemptState) -> None:
        if state.peers and self.history.is_due(elapsed):
            self.history.add(elapsed, state.peers, state.status_interval)
            if elapsed >= self._written + _WRITE_INTERVAL:
                self._write(elapsed)

    def close(self, elapsed: float, state: AttemptState) -> None:
        """At the end of an attempt."""
        if self.history.length:
            self.history.add(elapsed, state.statuses)
            self.history.forget_steps()
            self._write(elapsed)

    def _write(self, elapsed: float) -> None:
        self._written = elapsed
        self._recorder.document(HISTORY, self.history.to_json(), indent=None)
