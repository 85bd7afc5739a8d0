"""What a host sends to a launcher."""

from __future__ import annotations

from typing import Any, NamedTuple

from launcher.common.identity import ProcessIdentity
from launcher.common.reports import Error, Snapshot, Status
from launcher.protocol.facts import FirstEnding, Gpu, Interface, LostGpu, ProcessInfo
from launcher.protocol.tags import tagged


@tagged("hello")
class Hello(NamedTuple):
    """What a new agent says of its host."""

    hostname: str
    machine: str
    python: str
    workdir: str
    problems: list[tuple[str, str]]  # what, remedy
    interfaces: list[Interface]
    resolved: str | None  # Open.address as an IP address
    port: int
    nccl_configured: bool
    library_path: str  # a digest: values stay on their host
    leftovers: list[ProcessInfo]
    version: str = ""  # of Python
    code: str = ""  # the folder of our package there
    nccl_ifname: str = ""  # NCCL_SOCKET_IFNAME, from the environment or an nccl.conf
    nccl_family: str = ""  # NCCL_SOCKET_FAMILY, likewise
    device_order: str = ""  # the host's own CUDA_DEVICE_ORDER
    architecture: str = ""  # of a Linux host, as `uname -m` has it
    identity: ProcessIdentity | None = None
    unattended: list[str] = []  # noqa: RUF012 - other runs that go on there without a launcher
    time: float = 0.0  # on the host's own calendar clock


@tagged("done")
class Done(NamedTuple):
    """The answer to a request that has no other."""


@tagged("failed")
class Failed(NamedTuple):
    """The answer to a request that raised an exception."""

    error: str


@tagged("attached")
class Attached(NamedTuple):
    received: int


@tagged("missing")
class Missing(NamedTuple):
    """The agent does not answer, and has left no word."""

    is_dead: bool  # if not, nothing is known


@tagged("superseded")
class Superseded(NamedTuple):
    """Another launcher has taken the run over."""

    launcher_host: str


@tagged("found")
class Found(NamedTuple):
    """One agent's answer to `Query`. The bytes of the handover follow, if it has one."""

    run_id: str
    agent: int
    launcher_host: str
    state: str  # an `AgentState`, or "other-version"
    epoch: int = 0
    launcher_silence: float | None = None  # None if no launcher is connected
    attempt: int = -1
    host: int = -1
    began: float = 0.0  # the attempt, on the host's clock
    secrets: dict[str, Any] = {}  # noqa: RUF012
    cause: dict[str, Any] | None = None  # from `Stop`
    received: int = 0
    sent: int = 0
    confirmed: int = 0
    output_confirmed: float = 0.0  # a launcher has all the output up to this time
    is_drained: bool = False  # and that is all there is


@tagged("no-more")
class NoMore(NamedTuple):
    pass


@tagged("cleaned")
class Cleaned(NamedTuple):
    machine: str
    processes: list[ProcessInfo]
    is_certain: bool = True  # False if the agent's processes may be out of sight


@tagged("beat")
class Beat(NamedTuple):
    """The agent's heartbeat. It is not numbered, and never sent again."""

    stamp: float
    attempt: int
    peers: list[tuple[int, float]]  # host, seconds of silence
    ranks: list[Status]
    idle: list[tuple[int, float]] = []  # noqa: RUF012 - rank, seconds since its last sign of work
    finished: int = 0  # a bit for each host whose workers are known to have succeeded
    ending: FirstEnding | None = None
    suspended: float = 0.0  # for how long the host has not run, in all
    supplies: list[tuple[str, str, int, int]] = []  # noqa: RUF012 - resource, name, free and total bytes


@tagged("inventory")
class Inventory(NamedTuple):
    gpus: list[Gpu]
    machine: str = ""
    mask: str | None = None
    in_slurm: bool = False
    claims: dict[str, str] = {}  # noqa: RUF012 - GPU to the live run that holds it
    error: str = ""
    remedy: str = ""
    lost: list[LostGpu] = []  # noqa: RUF012 - cards that do not answer, and are not among `gpus`
    mps: bool = False
    is_unnamed: bool = False  # Slurm hands out this host's GPUs, but has set no mask; ours is then empty
    other_accelerator: str = ""  # on a host without NVIDIA's GPUs, another maker's device, as "an Intel GPU"
    lacks_backend: bool = False  # the host's torch cannot form a group on that device


@tagged("claimed")
class Claimed(NamedTuple):
    conflicts: dict[str, str]  # GPU to run; nothing was claimed unless it is empty or the claim was forced


@tagged("reached")
class Reached(NamedTuple):
    results: list[tuple[int, dict[str, str]]]  # agent, each address's error or ""
    sources: list[str]  # this host's addresses as the others saw them


@tagged("reserved")
class Reserved(NamedTuple):
    master_port: int
    horovod_port: int
    error: str


@tagged("matched")
class Matched(NamedTuple):
    found: bool


@tagged("surveyed")
class Surveyed(NamedTuple):
    facts: dict[str, Any]


@tagged("result")
class Result(NamedTuple):
    """A piece of what a rank's function returned, still pickled."""

    rank: int


@tagged("accepted")
class Accepted(NamedTuple):
    """A `Start` has been obeyed."""

    tasks: list[tuple[int, int, int]]  # task, rank, earlier tries; none for a group


@tagged("withdrawn")
class Withdrawn(NamedTuple):
    """The user has stopped this task, so it must not be started again. Every host keeps that for a later launcher."""

    task: int


@tagged("cut")
class Cut(NamedTuple):
    """The agent is ending this rank's task."""

    rank: int
    reason: str  # timeout or stopped
    at: list[Any] | None = None  # the frame in which it was last seen


@tagged("differing")
class Differing(NamedTuple):
    names: list[str]  # of the variables that this host lacks, or has with another value


@tagged("started")
class Started(NamedTuple):
    pids: list[tuple[int, int]]  # rank, pid


@tagged("output")
class Output(NamedTuple):
    rank: int
    stream: int  # 1 or 2; the bytes follow, and none mean the end
    task: int | None


@tagged("raised")
class Raised(NamedTuple):
    """An exception has ended the worker's main thread. Its exit may take much longer."""

    rank: int
    error: Error


@tagged("debugger-event")
class DebuggerEvent(NamedTuple):
    """News from a worker's pdb."""

    session: int
    rank: int
    place: str
    event: str  # prompt, stepping, running or quit
    text: str


@tagged("inspected")
class Inspected(NamedTuple):
    snapshots: list[Snapshot]
    gpus: list[Gpu]
    has_module: bool = False
    clues: dict[str, Any] = {}  # noqa: RUF012 - the answers to Inspect.questions
    wants_spy: bool = False


@tagged("spy-receipt")
class SpyReceipt(NamedTuple):
    is_done: bool  # no more pieces are wanted


@tagged("exited")
class Exited(NamedTuple):
    rank: int
    code: int  # negative for a signal
    asked: bool  # it had been told to stop
    stderr: str  # the last of it
    peak_memory: int
    evidence: dict[str, Any]


@tagged("note")
class Note(NamedTuple):
    """A warning for the user."""

    text: str


@tagged("signalled")
class Signalled(NamedTuple):
    """Slurm has sent the agent's step a signal that is meant for the workers."""

    signum: int


@tagged("forwarded")
class Forwarded(NamedTuple):
    """The workers have had such a signal, from Slurm or from `Forward`."""

    signum: int
    handlers: int  # how many of them handle it


@tagged("launcher-answer")
class LauncherAnswer(NamedTuple):
    answer: dict[str, Any] | None


@tagged("shortage")
class Shortage(NamedTuple):
    """A warning that the host is running out of something."""

    resource: str  # memory or disk
    text: str


@tagged("gpu-trouble")
class GpuTrouble(NamedTuple):
    """What NVML says against the GPU of these ranks."""

    ranks: list[int]
    gpu: int
    uuid: str
    kind: str
    text: str
    is_fault: bool
    is_new: bool  # it was not so before the attempt


@tagged("profiled")
class Profiled(NamedTuple):
    done: list[tuple[int, str]]  # rank, and why it has no trace, if it has none
    time: float  # on the host's own calendar clock, which is that of its traces


@tagged("trace-piece")
class TracePiece(NamedTuple):
    data: str  # compressed, in Base64; empty at the end


@tagged("debug")
class Debug(NamedTuple):
    """A line of the agent's debug log."""

    text: str


@tagged("ending")
class Ending(NamedTuple):
    """The agent is ending its workers by its own decision."""

    reason: str
    lost: list[int]
    leaves: bool = True
    first: FirstEnding | None = None
    finished: int = 0  # as in a Beat


@tagged("swept")
class Swept(NamedTuple):
    forced: list[ProcessInfo]
    leftovers: list[ProcessInfo]
    survivors: list[ProcessInfo]


@tagged("drained")
class Drained(NamedTuple):
    """Follows the last output of a sweep."""


@tagged("left")
class Left(NamedTuple):
    """The last message of an agent that was not dismissed."""

    hears_launcher: bool


HISTORY = (Accepted, Withdrawn, Started, Raised, Cut, Exited, Ending, Swept, GpuTrouble)
"""The reports from which a new supervisor rebuilds an attempt."""
