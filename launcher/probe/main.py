"""The probe's thread, and its connection to the agent. Nothing here may fail the worker."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import marshal
import os
import select
import sys
import time

from . import errors, frames
from .hooks import AfterImport
from .sampler import Sampler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STATUS_INTERVAL = 1.0
_NO_SIGPIPE = getattr(_socket, "MSG_NOSIGNAL", 0)


def start() -> None:
    Probe(os.environ.pop("LAUNCH_PROBE"), os.environ.pop("LAUNCH_PROBE_ADDRESS", ""))


class Probe:
    def __init__(self, path: str, address: str) -> None:
        self._pid = os.getpid()
        self._rank = int(os.environ["LAUNCH_RANK"])
        self._stopped = False
        self._working = _thread.allocate_lock()
        self._sending = _thread.allocate_lock()
        self._sampler = sampler = Sampler(address)
        self._agent = self._connect(path, "probe")
        self._crashes = self._connect(path, "crashes")
        if not faulthandler.is_enabled():
            faulthandler.enable(self._crashes.fileno(), all_threads=False)
        self._ending = errors.Ending(lambda raised: self._send("raised", raised))
        hooks = {
            "torch.distributed.distributed_c10d": sampler.torch.watch_distributed,
            "torch.optim.optimizer": sampler.torch.watch_optimizers,
            "horovod.common.basics": sampler.horovod.watch_basics,
            "horovod.torch.mpi_ops": sampler.horovod.watch_operations,
            "ctypes": self._locate_main_thread,
            "pdb": lambda pdb: self._lend_terminal(pdb, f"{path}-pdb"),
        }
        sys.meta_path.insert(0, AfterImport(hooks))
        atexit.register(self._at_exit)  # the first to register is the last to run
        os.register_at_fork(after_in_child=self._after_fork)
        # The thread inherits this mask. A signal delivered to it would not wake the main thread.
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def _connect(self, path: str, role: str) -> _socket.socket:
        connection = _socket.socket(_socket.AF_UNIX)
        connection.settimeout(5)
        connection.connect(path)
        facts = {"role": role, "rank": self._rank, "pid": self._pid, "python": sys.version}
        connection.sendall(_frame("hello", facts))
        return connection

    def _send(self, kind: str, content: dict[str, Any]) -> None:
        if os.getpid() == self._pid and self._sending.acquire(timeout=5):
            try:
                self._agent.sendall(_frame(kind, content), _NO_SIGPIPE)
            except OSError:
                self._stopped = True
            finally:
                self._sending.release()

    def _locate_main_thread(self, ctypes: Any) -> None:
        """Lets the agent read the stack from outside, when this thread cannot run."""
        if _thread.get_ident() == self._sampler.main_thread:
            self._send("thread", {"address": frames.thread_state(ctypes)})

    def _lend_terminal(self, pdb: Any, path: str) -> None:
        """`breakpoint()` calls this function too, unless PYTHONBREAKPOINT names another."""

        def set_trace(*, header: str | None = None, **_: Any) -> None:
            from . import debugger

            debugger.enter(path, self._rank, sys._getframe(1), header)

        pdb.set_trace = set_trace

    def _run(self) -> None:
        requests = select.poll()
        requests.register(self._agent, select.POLLIN)
        next_status = 0.0
        while not self._stopped:
            pause = self._sampler.next_pause()
            asked = bool(requests.poll(pause * 1000))
            with self._working:
                try:
                    if self._stopped or (asked and not (request := self._agent.recv(64))):
                        return
                    if asked:
                        if b"?" in request:
                            self._send("snapshot", self._snapshot(False))
                        else:
                            self._send("glance", self._sampler.glance())
                        continue
                    self._sampler.sample(pause)
                    if time.monotonic() >= next_status:
                        next_status = time.monotonic() + _STATUS_INTERVAL * 0.95
                        self._send("status", self._sampler.status())
                except OSError:
                    return
                except Exception:
                    continue  # a library was caught half imported, or its private parts have changed

    def _snapshot(self, final: bool) -> dict[str, Any]:
        snapshot = self._sampler.snapshot(final)
        # A rank that is in a collective is at work, even if it got there inside an `except` block.
        handling = (
            None if final or snapshot["operations"] else errors.being_handled(self._sampler.main_thread)
        )
        ending = {"raised": self._ending.raised, "exit": self._ending.exit, "handling": handling}
        return {**snapshot, **ending}

    def _at_exit(self) -> None:
        # A thread that is inside torch when the interpreter shuts down aborts the process.
        if os.getpid() == self._pid and self._working.acquire(timeout=5):
            try:
                self._ending.at_exit()
                self._send("last", self._snapshot(final=True))
            except Exception:
                pass
            finally:
                self._stopped = True
                self._working.release()

    def _after_fork(self) -> None:
        """A child, such as a DataLoader worker, is not the rank. Its crashes go to stderr."""
        try:
            self._agent.close()
            os.dup2(2, self._crashes.fileno(), inheritable=False)
        except OSError:
            pass


def _frame(kind: str, content: dict[str, Any]) -> bytes:
    data = marshal.dumps((kind, content), 4)
    return len(data).to_bytes(4, "big") + data
