"""A process that does a rank's imports in advance, and becomes that rank's worker at the next restart.

Like `preload.py`, it does its work while Python is still setting up, and the script runs when `serve` returns. Unlike
that, it is no fork: it has the rank's own variables, so a library may keep its rank from the time of its import.

It answers the agent with one line: `ready`, `paused`, `discard WHY`, `refuse WHY`, or `omit NUMBER`.
"""

from __future__ import annotations

import json
import os
import posix
import select
import socket
import sys
from typing import TYPE_CHECKING, Any, NoReturn

from . import as_worker, branches, random_state, variables
from .debuglog import describe, suppress
from .early_imports import EarlyImport, EarlyImports
from .frames import is_users
from .import_log import has_joined, own_cpus
from .libraries import LIBRARIES, OF_ONE_ATTEMPT, library_of
from .sources import Sources

if TYPE_CHECKING:
    from .import_log import Step

_LONGEST_LINE = 16 << 20
_OOM_SCORE = "/proc/self/oom_score_adj"


def serve(first_variables: dict[str, str]) -> None:
    """`first_variables` are those from before the user's sitecustomize."""
    try:
        Standby(first_variables).run()
    except BaseException:
        os._exit(1)  # only a worker that is fully set up may return


class Standby:
    """Follows the steps that the agent passes on from the running worker, until it is told to start."""

    def __init__(self, first_variables: dict[str, str]) -> None:
        self._agent = socket.socket(fileno=os.dup(0))
        self._unread = b""
        self._fds: list[int] = []
        self._steps: list[tuple[int, Step]] = []
        self._start: dict[str, Any] = {}
        self._done: list[EarlyImport] = []
        self._pid = os.getpid()
        self._folder = os.getcwd()
        self._cpus = own_cpus()
        self._variables = dict(os.environ)
        self._path = list(sys.path)
        self._set_at_startup = variables.changes(first_variables, os.environ)
        self._path_of_step: list[str] = []
        self._sources = Sources(self._before_loading)
        self._start_cuda: Any = None
        self._outputs = [open(os.memfd_create("output"), "r+b") for _ in range(2)]  # noqa: SIM115
        null = os.open(os.devnull, os.O_RDONLY)
        for target, fd in enumerate([null, *(each.fileno() for each in self._outputs)]):
            os.dup2(fd, target)
        os.close(null)
        self._oom_score = _swap_oom_score("1000")  # if memory runs out, it is the one to go

    def run(self) -> None:
        while not self._start:
            if self._steps:
                self._follow(*self._steps.pop(0))
                self._listen(patience=0)
            else:
                self._say("ready")
                self._listen(patience=None)
        if file := self._sources.first_change():
            self._give_up("discard", f"{file} has changed")
        self._become_the_worker()

    def _follow(self, number: int, step: Step) -> None:
        """A step that the next attempt may not take is left to that attempt."""
        if step["module"] in sys.modules:
            return
        importer = step["importer"]
        is_statement = importer is None or branches.is_import_statement(*importer)
        if is_statement and not branches.is_certain(step["callers"]):
            return
        if is_statement and not step["has_joined"]:
            self._import_for_the_script(step)
        elif self._done and library_of(step["module"]) in sys.modules:
            self._import_a_part(number, step)

    def _import_for_the_script(self, step: Step) -> None:
        self._sources.expect(step["stamps"])
        variables.replace_all(self._variables)
        variables.apply(step["variables"])
        early = EarlyImport(step)
        self._done.append(early)
        looked_for = set(self._sources.looked_for)
        missing = set(LIBRARIES).difference(sys.modules)
        numbers = random_state.current()
        early.variables_read = self._import(step)
        if random_state.has_drawn(numbers):
            early.random_state = random_state.current()
        early.looked_for = self._sources.looked_for - looked_for
        early.libraries = missing.intersection(sys.modules)

    def _import_a_part(self, number: int, step: Step) -> None:
        """Loads what a library loads when it is first used, as torch does `_dynamo` for an optimizer.

        The worker cannot tell when such an import is due, so it must not depend on the script's variables or seed.
        """
        before = dict(os.environ)
        latest = self._done[-1]
        numbers = random_state.current()
        read = self._import(step).difference(OF_ONE_ATTEMPT)
        if random_state.has_drawn(numbers):
            self._give_up(f"omit {number}", f"{step['module']} draws random numbers")
        as_the_worker_had_them = self._variables | step["variables"]
        if any(as_the_worker_had_them.get(name) != before.get(name) for name in read):
            self._give_up(f"omit {number}", f"the script sets a variable that {step['module']} reads")
        latest.read_by_parts |= {name: before.get(name) for name in read}
        latest.steps.append(step)

    def _import(self, step: Step) -> set[str]:
        """Returns the names of the variables that it read."""
        before = dict(os.environ)
        latest = self._done[-1]
        sys.path[:] = self._path_of_step = step["path"]
        try:
            with self._sources, variables.Reads() as reads:
                __import__(step["module"])
        except Exception:  # it may be the standby's own bad luck, and has left the library half loaded
            self._give_up("discard", f"importing {step['module']} failed ({describe()})")
        latest.variables_set |= variables.changes(before, os.environ)
        latest.folders_added += [each for each in sys.path if each not in step["path"]]
        return reads.names

    def _before_loading(self, name: str, file: str) -> None:
        # Some versions of torch write a module into a temporary folder, and add that to the path.
        generated = [each for each in sys.path if each not in self._path_of_step]
        if is_users(file) and not file.startswith(tuple(generated)):
            self._give_up("refuse", f"a library imports {name}, which is the job's own code")
        core = sys.modules.get("torch._C")
        if self._start_cuda is None and hasattr(core, "_cuda_init"):
            self._start_cuda = vars(core)["_cuda_init"]
            vars(core)["_cuda_init"] = self._wait_before_cuda

    def _wait_before_cuda(self) -> Any:
        """An import that needs the GPU stays where it is, and goes on from there at the restart."""
        self._await_the_start("paused")
        return self._start_cuda()

    def _await_the_start(self, answer: str) -> None:
        if not self._start:
            self._say(answer)
        while not self._start:
            self._listen(patience=None)

    def _listen(self, patience: float | None) -> None:
        while not self._start and select.select([self._agent], [], [], patience)[0]:
            data, fds, _, _ = socket.recv_fds(self._agent, 1 << 16, 2)
            if not data or len(self._unread) > _LONGEST_LINE:
                os._exit(0)
            *lines, self._unread = (self._unread + data).split(b"\n")
            self._fds += fds
            for request in map(json.loads, lines):
                self._start = request.get("start", {})
                self._steps += request.get("steps", ())
                patience = 0

    def _become_the_worker(self) -> None:
        as_worker.freeze_until_exit()
        if self._start_cuda:
            vars(sys.modules["torch._C"])["_cuda_init"] = self._start_cuda
        self._leave_the_agent()
        for target, printed in enumerate(self._outputs, 1):
            with printed:
                os.write(target, os.pread(printed.fileno(), 32 << 10, 0))
        as_worker.take_command(self._start["argv"], self._start["args"], self._start["fresh_env"])
        variables.replace_all(self._start["env"])
        variables.apply(self._set_at_startup)
        sys.path[:] = self._path
        EarlyImports(self._done, self._start_again_if_possible).watch()

    def _leave_the_agent(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        as_worker.take_outputs(self._fds)
        self._agent.close()
        _swap_oom_score(self._oom_score)

    def _give_up(self, answer: str, why: str) -> NoReturn:
        """The agent ends us for this. If it has just made us the worker, we start afresh instead."""
        self._await_the_start(f"{answer} {why}")
        self._leave_the_agent()
        self._start_afresh(why)

    def _start_again_if_possible(self, why: str) -> None:
        if os.getpid() != self._pid:
            return  # a DataLoader's worker, say
        if not has_joined():
            self._start_afresh(why)
        as_worker.tell_user(f"warning: {why}; set it before the script joins its group, or with --env")

    def _start_afresh(self, why: str) -> NoReturn:
        as_worker.tell_user(f"this worker starts without its standby, since {why}")
        os.chdir(self._folder)
        if sys.platform == "linux":
            with suppress(OSError):
                os.sched_setaffinity(0, self._cpus)
        posix.execve(
            sys.executable, self._start["argv"], self._start["fresh_env"]
        )  # the probe wraps os.execve

    def _say(self, words: str) -> None:
        line = words.replace("\n", " ").encode(errors="replace") + b"\n"
        with suppress(OSError):  # the agent hangs up once it has sent the start
            self._agent.sendall(line, socket.MSG_NOSIGNAL)


def _swap_oom_score(score: str) -> str:
    with suppress(OSError), open(_OOM_SCORE, "r+") as file:
        before = file.read()
        file.seek(0)
        file.write(score)
        return before
    return "0"
