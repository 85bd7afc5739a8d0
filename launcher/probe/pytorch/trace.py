"""One use of torch's profiler. Its state belongs to the thread that has prepared it, and no other can stop it."""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident

NOTE_KEY = "launchNote"
_NO_KERNELS = "GPU kernels are left out, since with CUDA graphs before CUDA 12.6 the job would stay slower"
_SAFE_TEARDOWN_FROM = (12, 6)
_TEARDOWN = "TEARDOWN_CUPTI"


class Trace:
    """One trace by torch's profiler, from its preparation to its file."""

    def __init__(self, steps: int, uses_graphs: bool) -> None:
        self.thread = get_ident()
        self.cpu_clock = time.CLOCK_THREAD_CPUTIME_ID
        if sys.platform == "linux":  # only there can one thread read another's
            self.cpu_clock = time.pthread_getcpuclockid(self.thread)
        self.steps_left = steps
        self.is_recording = self._is_prepared = False
        self._torch = torch = sys.modules["torch"]
        self._note = ""
        activities = [torch.profiler.ProfilerActivity.CPU]
        if torch.cuda.is_initialized():
            if _arrange_to_detach_cupti(torch.version.cuda, uses_graphs):
                activities.append(torch.profiler.ProfilerActivity.CUDA)
            else:
                self._note = _NO_KERNELS
        self._profiler = torch.profiler.profile(activities=activities)

    def prepare(self) -> None:
        self._profiler.prepare_trace()
        self._is_prepared = True

    def start(self) -> None:
        self._is_prepared = False
        self._profiler.start_trace()
        self.is_recording = True
        if self._note:
            self._profiler.add_metadata(NOTE_KEY, self._note)

    def write(self, path: str) -> None:
        self._profiler.stop_trace()
        self._profiler.export_chrome_trace(path)

    def discard(self) -> None:
        """Switches the profiler off, from whatever state an exception has left it in."""
        if self._is_prepared:
            self.start()
        if self._torch.autograd._profiler_enabled():
            # It would wait for the device, whose peers may be waiting for what this thread has yet to send.
            self._profiler.profiler.use_device = self._profiler.profiler.use_cuda = None
            self._profiler.stop_trace()


def is_in_backward() -> bool:
    """Autograd restores the profiler's state when it returns, so nothing may be switched in there."""
    return bool(sys.modules["torch"]._C._current_graph_task_id() != -1)


def skip_native_exit_handlers() -> None:
    """Has this process end, with its own exit code, as soon as Python has finished and C's files are flushed.

    In a forked child, the profiler's own exit handler would wait for ever for a thread that only the parent has.
    """
    ctypes = sys.modules["ctypes"]
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)  # the last to be registered runs first


def _arrange_to_detach_cupti(cuda: str | None, uses_graphs: bool) -> bool:
    """Returns whether kernels may be traced. CUPTI slows the job for as long as it stays attached."""
    if cuda is None or _TEARDOWN in os.environ:  # it is ROCm, or the user has chosen
        return True
    if uses_graphs and tuple(map(int, cuda.split(".")[:2])) < _SAFE_TEARDOWN_FROM:
        return False  # detaching has crashed there
    os.putenv(_TEARDOWN, "1")  # it stays, since the profiler reads it again later, in a thread of its own
    return True
