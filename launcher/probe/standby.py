"""A process that does a rank's imports in advance, and becomes that rank's worker at the next restart.

Like `preload.py`, it does its work while Python is still setting up, and the script runs when `serve` returns. Unlike
that, it is no fork: it has the rank's own variables, so a library may keep its rank from the time of its import.
"""

from __future__ import annotations

import gc
import json
import os
import select
import socket
import sys
from typing import Any, NoReturn

from .debuglog import suppress

_LONGEST_LINE = 16 << 20
_OOM_SCORE = "/proc/self/oom_score_adj"
# These act on the whole process as they are imported, so nothing from there on is done in advance.
_LEFT_TO_THE_SCRIPT = ("mpi4py.MPI", "gevent.monkey", "eventlet")


def serve(file_of: Any) -> None:
    try:
        Standby(file_of).run()
    except BaseException:
        os._exit(1)  # only a worker that is fully set up may return


class Standby:
    def __init__(self, file_of: Any) -> None:
        self._file_of = file_of
        self._agent = socket.socket(fileno=os.dup(0))
        self._unread, self._fds = b"", list[int]()
        self._steps: list[list[Any]] = []
        self._start: dict[str, Any] | None = None
        self._own: set[str] = set()
        self._is_finished = False
        self._set_by_imports: dict[str, str] = {}
        self._before_import = dict(os.environ)
        self._start_cuda: Any = None
        self._outputs = [open(os.memfd_create("output"), "r+b") for _ in range(2)]  # noqa: SIM115
        null = os.open(os.devnull, os.O_RDONLY)
        for target, fd in enumerate([null, *(each.fileno() for each in self._outputs)]):
            os.dup2(fd, target)
        os.close(null)
        self._oom_score = _swap_oom_score("1000")  # if memory runs out, it is the one to go

    def run(self) -> None:
        sys.meta_path.insert(0, self)
        while not self._start:
            if self._steps and not self._is_finished:
                self._do(*self._steps.pop())
                self._listen(patience=0)
            else:
                self._say("ready")
                self._listen(patience=None)
        self._become_the_worker()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name in self._own:
            self._give_up(f"a library imports {name}, which is the job's own code")
        core = sys.modules.get("torch._C")
        if self._start_cuda is None and hasattr(core, "_cuda_init"):
            self._start_cuda = vars(core)["_cuda_init"]
            vars(core)["_cuda_init"] = self._wait_before_cuda

    def _wait_before_cuda(self) -> Any:
        """An import that needs the GPU stays where it is, and goes on from there in the restarted worker."""
        self._note_variables()
        if not self._start:
            self._say("paused")
        while not self._start:
            self._listen(patience=None)
        self._become_the_worker()
        return self._start_cuda()

    def _do(self, kind: str, subject: Any, file: str = "") -> None:
        if kind == "env":
            for name, value in subject.items():
                os.environ.pop(name, None) if value is None else os.environ.update({name: value})
        elif kind == "import" and subject.partition(".")[0] not in self._own:
            self._is_finished = subject in _LEFT_TO_THE_SCRIPT
            if not self._is_finished and subject not in sys.modules:
                self._before_import = dict(os.environ)
                with suppress(Exception):  # the script will meet the same error
                    __import__(subject)
                self._note_variables()
            if not self._start and self._file_of(subject) not in (None, file):
                self._give_up(f"the script takes {subject} from another place than Python would")

    def _note_variables(self) -> None:
        """What a library sets as it is imported stays. What the script had set, the script sets again."""
        self._set_by_imports |= dict(os.environ.items() - self._before_import.items())

    def _listen(self, patience: float | None) -> None:
        while not self._start and select.select([self._agent], [], [], patience)[0]:
            data, fds, _, _ = socket.recv_fds(self._agent, 1 << 16, 2)
            if not data or len(self._unread) > _LONGEST_LINE:
                os._exit(0)
            *lines, self._unread = (self._unread + data).split(b"\n")
            self._fds += fds
            for request in map(json.loads, lines):
                self._start = request.get("start")
                self._own.update(request.get("own", ()))
                self._steps[:0] = reversed(request.get("steps", ()))
                patience = 0
        if hidden := [name for name in self._own if name in sys.modules and not self._start]:
            self._give_up(f"the job's own {hidden[0]} has the name of a module that a standby needs")

    def _become_the_worker(self) -> None:
        if self not in sys.meta_path:
            return
        assert self._start
        sys.meta_path.remove(self)
        gc.freeze()  # or the next crash would wait for Python to look for garbage among the libraries
        if self._start_cuda:
            vars(sys.modules["torch._C"])["_cuda_init"] = self._start_cuda
        self._take_the_outputs()
        for target, printed in enumerate(self._outputs, 1):
            with printed:
                os.write(target, os.pread(printed.fileno(), 32 << 10, 0))
        os.environ.clear()
        os.environ.update({**self._start["env"], **self._set_by_imports})
        sys.argv[1:] = self._start["args"]

    def _take_the_outputs(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for target, fd in enumerate(self._fds, 1):
            os.dup2(fd, target)
            os.close(fd)
        self._agent.close()
        _swap_oom_score(self._oom_score)

    def _give_up(self, why: str) -> NoReturn:
        """The agent ends us for this. If it has just made us the worker, we start afresh instead."""
        self._own = set()
        self._say(why)
        while not self._start:
            self._listen(patience=None)
        self._take_the_outputs()
        os.execve(sys.executable, self._start["argv"], self._start["fresh_env"])

    def _say(self, words: str) -> None:
        with suppress(OSError):  # the agent hangs up once it has sent the start
            self._agent.sendall(words.encode(errors="replace") + b"\n", socket.MSG_NOSIGNAL)


def _swap_oom_score(score: str) -> str:
    with suppress(OSError), open(_OOM_SCORE, "r+") as file:
        before = file.read()
        file.seek(0)
        file.write(score)
        return before
    return "0"
