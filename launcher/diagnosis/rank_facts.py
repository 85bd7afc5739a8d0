"""What is known of one rank."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.diagnosis.checked import read_or_none
from launcher.diagnosis.evidence import UNHEARD, Error, RankEnd, RankSnapshot, RankStatus

_NO_FIGURES = RankStatus()
_LONGEST_SLIM_MESSAGE = 300


@dataclass
class RankFacts:
    """What a rank's probe has told of it. Its start and its exit are among the facts of its process."""

    figures: RankStatus = field(default_factory=RankStatus)
    """Steps and waiting, as last reported."""
    raised: Error | None = None
    """The exception that it reported while it was still running."""
    last_words: RankSnapshot = UNHEARD
    """Once it has ended: its last status, and what else it had time to say."""
    crash: str = ""
    """What faulthandler wrote."""

    @property
    def is_heard(self) -> bool:
        return self.figures != _NO_FIGURES

    @property
    def error(self) -> Error | None:
        """The exception that ended it, however that was reported."""
        return self.raised or self.last_words.raised

    def take_last_words(self, evidence: Mapping[str, Any]) -> None:
        """Takes the probe's part of what the agent has sent at the process's end."""
        end = read_or_none(RankEnd, evidence)
        if end is None:
            return
        self.last_words = end.last
        self.crash = end.crash
        if end.last.progress_count is not None:
            self.figures = read_or_none(RankStatus, evidence["last"]) or self.figures

    def slim(self) -> "RankFacts":
        """Only what a report says of a task that has ended, of which there may be thousands."""
        if self.error is None:
            return RankFacts(_NO_FIGURES)
        first_line = self.error.message.partition("\n")[0]
        return RankFacts(_NO_FIGURES, Error(first_line[:_LONGEST_SLIM_MESSAGE]))
