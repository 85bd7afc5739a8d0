"""What `launch status` shows of a run, and how that is read from the run's folder."""

from dataclasses import dataclass

from launcher.client.live import where_to_ask
from launcher.diagnosis.history import History
from launcher.record.folder import HISTORY, rank_log
from launcher.record.logs import last_line
from launcher.record.runs import Run
from launcher.render.sparklines import trends_of
from launcher.render.status import recorded_row
from launcher.supervisor.services.answers import Document, Status


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A run's entry in the list of runs. Its fields are those of `launch status --json`."""

    run_id: str
    started: float | None
    command: list[str]
    launcher_host: str
    launcher_pid: int | None
    outcome: str
    name: str | None
    world_size: int | None
    folder: str | None
    slurm_job: str | None

    def to_json(self) -> Document:
        return dict(vars(self))


@dataclass(frozen=True)
class RunStatus:
    """All that `launch status RUN` shows."""

    outline: Outline
    status: Status

    def to_json(self) -> Document:
        return self.outline.to_json() | self.status.to_json()


def recorded_outline(run: Run, outcome: str) -> Outline:
    plan = run.folder.read("plan.json") or {}
    return Outline(
        run_id=run.id,
        started=run.about.started,
        command=run.about.command,
        launcher_host=run.about.launcher_host,
        launcher_pid=run.about.launcher_pid,
        outcome=outcome,
        name=run.about.name,
        world_size=plan.get("world_size"),
        folder=run.folder.path,
        slurm_job=run.slurm_name,
    )


def recorded_status(run: Run, with_trends: bool) -> RunStatus:
    """The status as far as the folder tells it."""
    report = run.report()
    if report["outcome"] != "running":
        summary = report["summary"]
    elif run.goes_on:
        summary = "its launcher does not answer"
    else:
        summary = where_to_ask(run)
    trends = None
    if with_trends:
        trends = trends_of(History.from_json(run.folder.read(HISTORY)))
    rows = [
        recorded_row(rank, last_line(run.folder.file(rank_log(rank["rank"])))) for rank in report["ranks"]
    ]
    status = Status(
        phase=None,
        seconds=report["seconds"],
        synced=report["synced"],
        restarts=report["restarts"],
        trends=trends,
        ranks=rows,
        summary=summary,
        findings=report["findings"],
    )
    return RunStatus(recorded_outline(run, report["outcome"]), status)
