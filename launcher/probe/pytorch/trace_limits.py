"""When a trace must be given up, for the time or the memory that it takes."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    # The time, the training thread's CPU time, and the process's resident bytes.
    Reading = tuple[float, float, int]

NO_STEP = "no step came for too long; try again when the job trains"
OTHER_WORK = "other work came between the steps, such as validation; try again when the job trains"
# While torch stops and writes a trace, it needs so many times the memory that it needed to record it.
_GROWTH_AT_THE_END = 10
_LEAST_PATIENCE = 60.0
_USUAL_STEPS = 4  # recording can double a step's CPU time
_LEAST_CPU_TIME = 0.01
_HARMLESS_BYTES = 4 << 20


class TraceLimits:
    """A step is measured against those before the recording, since healthy jobs' steps differ a millionfold."""

    def __init__(self, memory: int) -> None:
        """`memory` is how many bytes the trace may take at its peak."""
        self._memory = memory
        self._step: Reading | None = None
        self._lengths: list[tuple[float, float]] = []
        self._usual_bytes = 0

    def begin_step(self, reading: Reading) -> None:
        self._step = reading

    def end_usual_step(self, time: float, cpu_time: float) -> None:
        """One that was not recorded. The shorter of the last two counts, since the other may have had a validation."""
        if self._step:
            self._lengths = [*self._lengths[-1:], (time - self._step[0], cpu_time - self._step[1])]

    def note_memory(self, size: int) -> None:
        """Of the job itself, before the recording."""
        self._usual_bytes = max(self._usual_bytes, size)

    def objection(self, reading: Reading, is_recording: bool) -> str:
        if self._step is None or not self._lengths:
            return ""
        usual_time, usual_cpu_time = map(min, zip(*self._lengths))
        time, cpu_time, growth = (now - then for now, then in zip(reading, self._step))
        if time > _LEAST_PATIENCE + _USUAL_STEPS * usual_time:
            return NO_STEP
        if not is_recording:
            return ""
        if cpu_time > _LEAST_CPU_TIME + _USUAL_STEPS * usual_cpu_time and growth > _HARMLESS_BYTES:
            return OTHER_WORK
        if (reading[2] - self._usual_bytes) * _GROWTH_AT_THE_END > self._memory:
            return (
                f"it would take over {self._memory >> 20:,} MiB of memory; ask for fewer --steps or --ranks"
            )
        return ""
