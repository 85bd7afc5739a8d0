"""The parent that imports torch once and forks a host's workers.

It is started with the workers' own command line, and does its work while Python is still setting up. Each child
returns from `serve`, and the interpreter then runs the script as it always does.
"""

from __future__ import annotations

import ctypes
import gc
import json
import os
import select
import socket
import sys
from typing import Any, NoReturn

from .debuglog import suppress

_LONGEST_REQUEST = 16 << 20

Order = tuple[dict[str, Any], list[int]]
"""A worker's arguments and variables, and its stdout and stderr."""


def serve(modules: list[str]) -> None:
    try:
        _serve(modules)
    except BaseException:
        os._exit(1)  # only a worker that is fully set up may return


def _serve(modules: list[str]) -> None:
    agent = socket.socket(fileno=os.dup(0))
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    before = dict(os.environ)
    problem = _import(modules) or _why_forking_is_unsafe()
    set_by_imports = {name: value for name, value in os.environ.items() if before.get(name) != value}
    _answer(agent, problem)
    while not problem and (fds := socket.recv_fds(agent, 1, 1)[1]):
        with socket.socket(fileno=fds[0]) as line:
            if order := _fork_an_orphan(line):
                agent.close()
                _become_worker(*order, set_by_imports)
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
    gc.freeze()
    gc.enable()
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
    return "" if threads == 1 else "the import left threads running" if threads else "this is not Linux"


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


def _fork_an_orphan(line: socket.socket) -> Order | None:
    """Returns the order in the new process. The agent adopts that, and so learns its exit code like any worker's.

    Until its order comes, the new process stays below this one, where the agent's sweeps leave it alone.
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
    os.setsid()
    with open(writer, "w") as pid_for_parent:
        pid_for_parent.write(str(os.getpid()))
    return order


def _become_worker(request: dict[str, Any], fds: list[int], set_by_imports: dict[str, str]) -> None:
    for target, fd in enumerate(fds, 1):
        os.dup2(fd, target)
        os.close(fd)
    _relabel(request["env"])
    os.environ.clear()
    os.environ.update({**set_by_imports, **request["env"]})
    sys.argv[1:] = request["args"]
    # `random` reseeds itself after a fork. These two would give every rank the same numbers.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def _relabel(env: dict[str, str]) -> None:
    """Other processes see only the environment that the parent started with, which has blanks to fill in."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    for name in ("LAUNCH_RANK", "LAUNCH_GPU"):
        if address := getenv(name.encode()):
            room = len(ctypes.string_at(address))
            ctypes.memmove(address, env.get(name, "").encode().ljust(room), room)


def _answer(agent: socket.socket, answer: object) -> None:
    agent.sendall(json.dumps(answer).encode() + b"\n")


def _leave() -> NoReturn:
    os._exit(0)
