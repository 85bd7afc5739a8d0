"""The parent that imports torch once and forks a host's workers.

It is started with the workers' own command line, and does its work while Python is still setting up. Each child
returns from `serve`, and the interpreter then runs the script as it always does.
"""

from __future__ import annotations

import gc
import json
import os
import select
import socket
import sys
from typing import Any, NoReturn

from . import as_worker, import_log, variables
from .debuglog import suppress
from .sources import Sources, holds_any

_LONGEST_REQUEST = 16 << 20
# Read at import too, but by compiled code, where it cannot be seen.
_READ_NATIVELY = ("MKL_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCH_CPP_LOG_LEVEL")

Order = tuple[dict[str, Any], list[int]]
"""A worker's arguments and variables, and its stdout and stderr."""


def serve(modules: list[str], first_variables: dict[str, str]) -> None:
    """`first_variables` are those from before the user's sitecustomize."""
    try:
        _serve(modules, first_variables)
    except BaseException:
        os._exit(1)  # only a worker that is fully set up may return


def _serve(modules: list[str], first_variables: dict[str, str]) -> None:
    agent = socket.socket(fileno=os.dup(0))
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    sources = Sources()
    with sources, variables.Reads() as reads:
        problem = _import(modules)
    problem = problem or _why_the_script_would_differ(sources) or _why_forking_is_unsafe()
    set_by_imports = variables.changes(first_variables, os.environ)
    read = {name: os.environ.get(name) for name in reads.names.union(_READ_NATIVELY)}
    _answer(agent, problem)
    while not problem and (fds := socket.recv_fds(agent, 1, 1)[1]):
        with socket.socket(fileno=fds[0]) as line:
            if order := _fork_an_orphan(line, sources):
                agent.close()
                _become_worker(*order, set_by_imports)
                _warn_of_late_changes(read)
                import_log.note_preloaded(modules)
                if line.recv(1):  # or else the agent no longer wants this worker
                    return
                _leave()
    _leave()


def _import(modules: list[str]) -> str:
    gc.disable()  # there is no garbage to find, and a collection in a child would copy every page
    try:
        for name in modules:
            __import__(name)
    except Exception as error:
        return f"importing {name} failed ({type(error).__name__}: {error})"
    as_worker.freeze_until_exit()
    gc.enable()
    return ""


def _why_the_script_would_differ(sources: Sources) -> str:
    """Python puts the script's folder on the path only after we have imported."""
    folder = os.getcwd() if sys.argv[0] == "-m" else os.path.dirname(os.path.realpath(sys.argv[0]))
    if folder not in sys.path and holds_any(folder, sources.looked_for.intersection(sys.modules)):
        return f"{folder} has a module of the same name as one that the libraries import"
    return ""


def _why_forking_is_unsafe() -> str:
    cuda = sys.modules.get("torch.cuda")
    if (cuda and cuda.is_initialized()) or any(
        path.startswith(("/dev/nvidia", "/dev/kfd")) for path in _open_files()
    ):
        return "the import initialised CUDA"
    # Libraries that are ready for a fork, as OpenBLAS is, end their threads at the first one.
    os.waitpid(os.fork() or _leave(), 0)
    threads = len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0
    if not threads:
        return "this is not Linux"
    if threads > 1:
        return "the import left threads running"
    return ""


def _open_files() -> list[str]:
    paths = []
    for fd in os.listdir("/dev/fd"):
        with suppress(OSError):
            paths.append(os.readlink(f"/dev/fd/{fd}"))
    return paths


def _receive(line: socket.socket) -> Order | None:
    outputs = socket.recv_fds(line, 1, 2)[1]
    with line.makefile("rb") as reader:
        data = reader.readline(_LONGEST_REQUEST)
    return (json.loads(data), outputs) if data.endswith(b"\n") else None


def _fork_an_orphan(line: socket.socket, sources: Sources) -> Order | None:
    """Returns the order in the new process. The agent adopts that, and so learns its exit code like any worker's.

    Until its order comes, the new process stays below this one, where the agent's teardowns leave it alone.
    If the libraries have changed since their import, it leaves, and the agent is told the pid 0.
    """
    reader, writer = os.pipe()
    if middle := os.fork():
        os.close(writer)
        os.waitpid(middle, 0)
        with open(reader, "rb") as pid, suppress(ConnectionError):
            _answer(line, int(pid.read() or 0))
        return None
    if os.fork():
        os.close(writer)
        select.select([reader], [], [])
        _leave()
    os.close(reader)
    order = _receive(line) or _leave()
    if sources.first_change():
        _leave()
    os.setsid()
    with open(writer, "w") as pid_for_parent:
        pid_for_parent.write(str(os.getpid()))
    return order


def _become_worker(request: dict[str, Any], fds: list[int], set_by_imports: variables.Changes) -> None:
    as_worker.take_outputs(fds)
    as_worker.take_command(request["argv"], request["args"], request["env"])
    variables.replace_all(request["env"])
    variables.apply(set_by_imports)
    # `random` reseeds itself after a fork. These two would give every rank the same numbers.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _warn_of_late_changes(read: dict[str, str | None]) -> None:
    def warn(name: str, value: str | None) -> None:
        if read.get(name, value) != value:
            del read[name]
            as_worker.tell_user(
                f"warning: the script sets {name}, which the libraries of --preload have read already;"
                " set it with --env"
            )

    variables.watch(warn)


def _answer(agent: socket.socket, answer: object) -> None:
    agent.sendall(json.dumps(answer).encode() + b"\n")


def _leave() -> NoReturn:
    os._exit(0)
