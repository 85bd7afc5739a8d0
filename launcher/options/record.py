"""Everything that the user chose for a launch."""

from collections.abc import Container, Mapping
from typing import Literal, NamedTuple

from launcher.planning.model import PlanOptions
from launcher.protocol import Hello
from launcher.spec.slurm import SlurmJob
from launcher.transport.dialer import ConnectOptions

PRELOADABLE = ("torch", "numpy", "torch._dynamo", "horovod.torch")
"""Each is tested to keep nothing about its rank from the time of its import."""


class Command(NamedTuple):
    kind: Literal["script", "module", "program", "function", "builtin"]
    target: str
    args: tuple[str, ...] = ()
    call: bytes = b""
    """A function with its arguments, pickled."""

    def start(self, host: Hello) -> list[str]:
        """The command line up to the arguments."""
        if self.kind in ("function", "builtin"):
            return [host.python, "-u", f"{host.code}/probe/{'call.py' if self.call else self.target}"]
        return [
            *{"script": [host.python, "-u"], "module": [host.python, "-u", "-m"]}.get(self.kind, []),
            self.target,
        ]


class Options(NamedTuple):
    command: Command | None = None
    rules: PlanOptions = PlanOptions()
    access: ConnectOptions = ConnectOptions()
    setup: str | None = None
    python: str | None = None
    workdir: str | None = None
    env: Mapping[str, str] = {}
    interface: str | None = None
    master_addr: str | None = None
    master_port: int | None = None
    allow_busy_gpus: bool = False
    wait_for_gpus: bool = False
    probe: bool = True
    stall_warning: float = 30.0
    stall_timeout: float | None = None
    progress_timeout: float | None = None
    peer_timeout: float = 30.0
    launcher_timeout: float = 86400.0
    survive: bool = False
    grace: float = 30.0
    max_restarts: int = 0
    restart_args: tuple[str, ...] = ()
    resume_if: str | None = None
    no_restart_on: tuple[int, ...] = ()
    min_workers: int | None = None
    time_limit: float | None = None
    on_event: str | None = None
    share: tuple[str, ...] = ()
    share_from: str | None = None
    standby: bool = False
    requeue: bool = False
    slurm: SlurmJob | None = None
    preload: tuple[str, ...] = ()
    tasks: tuple[tuple[str, ...], ...] | None = None
    skipped_tasks: tuple[int, ...] = ()
    retries: int = 0
    task_timeout: float | None = None
    gpus_per_task: int = 1
    is_task: bool = False
    """Of a sweep, which holds its GPUs."""
    gpus: int | None = None
    gpu_memory: int | None = None
    stdin: bool = False
    name: str | None = None
    config: str | None = None
    """The file that has given defaults."""
    words: dict[str, list[str]] | None = None
    """For `launch retry`: the options that may be recorded, and the names of those that may not."""
    local_rank_arg: bool = False
    sync: bool = False
    sync_include: tuple[str, ...] = ()
    sync_dir: str | None = None
    listed: bool = True
    """Whether commands such as `launch status` find the run."""
    run_dir: str | None = None
    tag: bool = True
    show_ranks: Container[int] | None = None
    verbose: bool = False
    origin: str = ""
    """Names the working folder. Successive runs that have the same origin are one line, for --share."""
    default_python: str | None = None
    exports: dict[str, str] | None = None
    """After a takeover, these two are the first launcher's interpreter and the variables that it forwarded."""

    @property
    def takes_gpus_as_they_free_up(self) -> bool:
        return self.tasks is not None and not self.allow_busy_gpus


def for_looking(options: Options) -> Options:
    """For agents that start nothing, and so need neither the script nor its folder."""
    return options._replace(command=None, sync=False, workdir="~", survive=False)


class RunSpec(NamedTuple):
    """What stays the same for a whole run."""

    run_id: str
    started: float
    """Unix time."""
    options: Options
