"""The fields of a rank in `launch status --json`. docs/json.md says what each holds."""

from launcher.results.report import RankTime


class RankRow(RankTime):
    """What one rank is doing now, or how it ended. An older launcher's answer may lack `split` and `lines`."""

    host: str
    gpu: int | str | None
    pid: int | None
    steps: int | None
    waiting_share: float | None
    state: str
    steps_per_second: float | None
    memory: int | None
    gpu_memory: int | None
    gpu_busy: float | None
    last_line: str
