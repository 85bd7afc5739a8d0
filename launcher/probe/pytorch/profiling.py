"""`launch profile`: torch's profiler for a few steps. Only the training thread can switch it on and off."""

from __future__ import annotations

import sys

from ..hooks import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .captures import Captures

HAS_ITS_OWN = "the script has a profiler of its own"
_PROFILERS = {
    "torch.autograd.profiler": ("profile", "emit_nvtx", "emit_itt"),
    "torch.profiler.profiler": ("_KinetoProfile",),
}


class Profiling:
    def __init__(self, path: str, captures: Captures, report: Callable[[str], None]) -> None:
        """`report` gets what went wrong, or nothing once the trace is at `path`."""
        self._path = path
        self._captures = captures
        self._report = report
        self._wanted: tuple[int, int] | None = None
        self._profiler: Any = None
        self._steps_left = 0
        self._is_recording = self._is_calling = self._script_has_one = False

    def callbacks(self) -> dict[str, Callable[[Any], None]]:
        """For `after_import`."""
        return dict.fromkeys(_PROFILERS, self._watch)

    def request(self, first_step: int, steps: int) -> None:
        """With no steps, it withdraws the earlier request."""
        self._wanted = (first_step, steps) if steps and not self._script_has_one else None
        if steps and self._script_has_one:
            self._report(HAS_ITS_OWN)

    def after_step(self, count: int) -> None:
        is_due = self._profiler or (self._wanted and count >= self._wanted[0] - 2)
        if not is_due or self._captures.is_under_way:
            return
        self._is_calling = True
        try:
            self._advance()
        except Exception as error:
            self._abandon(f"torch's profiler failed ({type(error).__name__}: {error})"[:300])
        finally:
            self._is_calling = False

    def _advance(self) -> None:
        torch = sys.modules["torch"]
        if self._profiler is None:
            assert self._wanted
            if self._script_has_one or torch.autograd._profiler_enabled():
                return self._abandon(HAS_ITS_OWN)
            kinds = torch.profiler.ProfilerActivity
            activities = [kinds.CPU, kinds.CUDA] if torch.cuda.is_initialized() else [kinds.CPU]
            self._profiler, self._steps_left = torch.profiler.profile(activities=activities), self._wanted[1]
            self._profiler.prepare_trace()  # which is slow, so it gets a step that is not recorded
        elif not self._wanted:
            self._abandon("")
        elif not self._is_recording:
            self._is_recording = True
            self._profiler.start_trace()
        elif self._steps_left > 1:
            self._steps_left -= 1
        else:
            profiler, self._profiler, self._wanted, self._is_recording = self._profiler, None, None, False
            profiler.stop_trace()
            profiler.export_chrome_trace(self._path)
            self._report("")

    def _abandon(self, why: str) -> None:
        profiler, was_recording = self._profiler, self._is_recording
        self._profiler, self._wanted, self._is_recording = None, None, False
        if why:
            self._report(why)
        if profiler:
            was_recording or profiler.start_trace()
            profiler.stop_trace()

    def _watch(self, module: Any) -> None:
        for name in _PROFILERS[module.__name__]:
            wrap(getattr(module, name), "__init__", before=self._make_way)

    def _make_way(self, _: object) -> None:
        if not self._is_calling:
            self._script_has_one = True
            if self._wanted or self._profiler:
                self._abandon(HAS_ITS_OWN)


def path_for(probe_socket: str, pid: int) -> str:
    """Beside the agent's socket, under a name that is removed with the run's other scratch files."""
    return f"{probe_socket.removesuffix('probe')}scratch-trace-{pid}.json"
