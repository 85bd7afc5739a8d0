"""The records that messages carry."""

from __future__ import annotations

from typing import TypedDict

from launcher.common.identity import ProcessIdentity

LIVE = "its run is live; name the run to end it"
"""One of the reasons for which cleanup spares a process."""


class Holder(TypedDict):
    """A process that holds memory on a GPU."""

    pid: int
    user: str | None  # None where the pid belongs to another container
    command: str | None
    memory: int | None
    run: str | None
    rank: int | None
    is_of_this_run: bool  # older run folders lack it


class Trouble(TypedDict):
    """One thing that NVML says against a GPU."""

    kind: str  # xid-N, ecc, remap, throttled or pcie
    text: str  # what follows "GPU 1" in a sentence
    is_fault: bool  # the card needs a reset or a repair


class Gpu(TypedDict):
    """A GPU, and its present use."""

    index: int
    uuid: str
    name: str
    total: int | None  # None where NVML cannot report memory
    used: int | None
    busy: int | None  # percent
    holders: list[Holder]  # without a desktop's own programs
    parent: str | None  # for a MIG instance, its GPU's UUID
    troubles: list[Trouble]
    cpus: str | None  # those near it that the job may use, as in "0-7,16"; None where NVML cannot tell
    desktop_memory: int  # the part of `used` that a desktop's programs hold; older run folders lack it


class LostGpu(TypedDict):
    """A card that does not answer."""

    index: int
    uuid: str | None
    error: str
    troubles: list[Trouble]


class Interface(TypedDict):
    """One address of a network interface."""

    name: str
    address: str
    prefix: int
    first: bool  # Gloo can use only an interface's first address
    speed: int
    infiniband: bool
    physical: bool


class ProcessInfo(TypedDict):
    """A process that a teardown or a cleanup has found."""

    pid: int
    run: str | None
    rank: int | None
    age: float
    gpu: str | None
    command: str
    state: str
    reason: str


class WorkerSpec(TypedDict):
    """How one worker is to be started."""

    number: int  # its index in the plan
    rank: int  # the one that its variables give it
    argv: list[str]
    env: dict[str, str]
    gpu: str | None  # its UUID
    task: int | None
    cpus: str  # to which it is pinned, if any


class PlannedGpu(TypedDict):
    """One of the GPUs that a watched command is given."""

    mask: str  # its name in CUDA_VISIBLE_DEVICES
    uuid: str | None


class Terminal(TypedDict):
    """The terminal that a watched command is to believe it writes to."""

    streams: list[int]
    columns: int
    lines: int


class Watching(TypedDict):
    """What an agent needs for a worker that starts its own ranks."""

    gpus: list[PlannedGpu]
    terminal: Terminal | None
    expects_ranks: bool  # the user is to be told if none is seen


class AgentAddress(TypedDict):
    """How a launcher names one of its agents to a new connection on that host."""

    run_id: str
    agent: int
    identity: ProcessIdentity
    key: str  # lets the launcher in where the runtime folder cannot vouch for it
    epoch: int  # the launcher's own
    may_be_elsewhere: bool  # --wrap may have put the agent into another container than this connection


class FirstEnding(TypedDict):
    """The first host that began to end its workers, as the agents tell one another."""

    host: int
    reason: str
    lost: list[int]
