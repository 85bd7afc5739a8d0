"""What is known of one worker, or of one try of a task."""

from dataclasses import dataclass, field, replace
from typing import Any

from launcher import protocol as p
from launcher.diagnosis.evidence import Error, ExitEvidence, RankStatus
from launcher.diagnosis.frames import Frame
from launcher.diagnosis.outcome import shell_code

_PROMPTLY = 0.5
_NOTHING: dict[str, Any] = {}
_NO_EVIDENCE, _NO_FIGURES = ExitEvidence(), RankStatus()


@dataclass
class RankFacts:
    pid: int | None = None
    started: float | None = None
    raised: Error | None = None
    exit: p.Exited | None = None
    exited: float | None = None
    started_at: float | None = None
    exited_at: float | None = None
    """These two are in real seconds since the run began, and the two above on the launcher's running clock."""
    evidence: ExitEvidence = field(default_factory=ExitEvidence)
    figures: RankStatus = field(default_factory=RankStatus)
    """Steps and waiting, as last reported."""
    cut: str = ""
    """Why a task did not end by itself: timeout, stopped or host-lost."""
    cut_at: Frame | None = None
    is_lost: bool = False
    may_still_run: bool = False

    @property
    def exit_code(self) -> int | None:
        """As a shell would show it."""
        return None if self.exit is None else shell_code(self.exit.code)

    def exited_promptly(self, stopping: float | None) -> bool:
        return self.exited is not None and self.exited <= (stopping or self.exited) + _PROMPTLY

    def slim(self) -> "RankFacts":
        """Only what a report says of a task that has ended, of which there may be thousands."""
        error = self.raised or self.evidence.last.raised
        return replace(
            self,
            raised=error and Error(error.message.partition("\n")[0][:300]),
            exit=self.exit and self.exit._replace(stderr="", evidence=_NOTHING),
            evidence=_NO_EVIDENCE._replace(peak_gpu_memory=self.evidence.peak_gpu_memory),
            figures=_NO_FIGURES,
        )
