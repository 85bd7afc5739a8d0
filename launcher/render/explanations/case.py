"""What an explanation is made from."""

import re
from typing import NamedTuple

from launcher.diagnosis.attempt_state import AttemptState
from launcher.diagnosis.evidence import ExitEvidence
from launcher.diagnosis.failure.causes import Failure, rank_at_fault
from launcher.diagnosis.failure.clues import Clues, clues_to
from launcher.planning.model import Device, Worker
from launcher.protocol import Gpu


class Case(NamedTuple):
    """A failure to explain, with its attempt's state and the match of the pattern that chose the explanation."""

    failure: Failure
    state: AttemptState
    match: re.Match[str]

    @property
    def worker(self) -> Worker:
        return self.state.roster.worker_of(self.failure.rank)

    @property
    def worker_at_fault(self) -> Worker:
        """The worker in which the error began. It differs from `worker` if that only passed the error on."""
        return self.state.roster.worker_of(rank_at_fault(self.failure, self.state))

    @property
    def device(self) -> Device:
        return self.state.roster.placement_of(self.failure.rank).device

    @property
    def evidence(self) -> ExitEvidence:
        return self.state.process_of(self.failure.rank).evidence

    @property
    def gpu(self) -> Gpu | None:
        return next((gpu for gpu in self.state.examined.gpus if gpu["uuid"] == self.device.uuid), None)

    def clues(self, host: int) -> Clues:
        return clues_to(self.failure, self.state).get(host, Clues())
