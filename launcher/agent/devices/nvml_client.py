"""Asking the process of `nvml_server` under a deadline, and telling whose fault it is if no answer comes."""

from __future__ import annotations

import asyncio
import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from launcher.agent.devices import presence
from launcher.agent.processes.children import Children, Helper
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.common.waiting import within

_TIMEOUT = 30.0
# Without persistence mode the first call starts up every card, which has taken over 25 s for eight of them.
_FIRST_TIMEOUT = 180.0
_SLOW_START = 10.0
_MOST_SKIPPED = 8

_WAY_AROUND = "Or use --cpu or --no-gpu-check."
_DRIVER_REMEDY = f"Check `nvidia-smi` there; a reboot fixes most driver faults. {_WAY_AROUND}"
_SILENCE_REMEDY = (
    "If `nvidia-smi` there is only slow, turn on persistence mode (`nvidia-smi -pm 1`), or allow more time "
    f"with --env LAUNCH_NVML_TIMEOUT=SECONDS. If it hangs, the driver needs a reboot. {_WAY_AROUND}"
)
_OWN_REMEDY = "Please report it. Until then, list the GPUs' ids and pass --no-gpu-check."


class NvmlFailure(Exception):
    """The GPUs could not be read."""

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.remedy = remedy


class NvmlClient:
    """Calls `warn` if NVML is slow to start, and once for each optional query that has to be done without."""

    def __init__(self, children: Children, env: dict[str, str], warn: Callable[[str], None]) -> None:
        self._children = children
        self._warn = warn
        self._helper: Helper | None = None
        self._turn = asyncio.Lock()
        self._is_first = True
        self._skipped: list[str] = []
        self._failed: set[str] = set()
        self.timeout = _TIMEOUT
        self._first_timeout = _FIRST_TIMEOUT
        with debuglog.suppress(KeyError, ValueError):
            self.timeout = self._first_timeout = float(env["LAUNCH_NVML_TIMEOUT"])

    async def read(self) -> dict[str, Any]:
        """Returns the answer of `Cards.read`, which is empty on a host without cards. Raises NvmlFailure."""
        async with self._turn:
            answer = await self._read_in_time()
        if "own_error" in answer:
            problem = f"launch's own code failed as it read the GPUs: {answer['own_error']}"
            raise NvmlFailure(problem, _OWN_REMEDY)
        # CPU nodes that share an image with GPU nodes have the library, and nothing to load a driver for.
        if answer.get("no_driver") and not await in_thread(presence.has_nvidia_card):
            return {}
        if "error" in answer:
            raise NvmlFailure(f"the NVIDIA driver fails: {answer['error']}", _DRIVER_REMEDY)
        for function, error in answer.get("failed_queries", {}).items():
            if function not in self._failed:
                self._failed.add(function)
                self._warn(f"launch's own code failed to call {function}, and continues without it: {error}")
        return answer

    def close(self) -> None:
        if self._helper:
            self._helper.end(signal.SIGKILL)
            self._helper = None

    async def _read_in_time(self) -> dict[str, Any]:
        timeout = self._first_timeout if self._is_first else self.timeout
        query_timeout = min(self.timeout, timeout / 2)
        reading = asyncio.ensure_future(within(timeout, self._read(query_timeout)))
        try:
            await asyncio.wait([reading], timeout=_SLOW_START)
            if self._is_first and not reading.done():
                self._warn(
                    f"NVML is slow to start, as it is without persistence mode; it has up to {timeout:g} s"
                )
            return await reading
        except asyncio.TimeoutError:
            self.close()
            raise NvmlFailure(f"NVML gave no answer in {timeout:g} s", _SILENCE_REMEDY) from None
        finally:
            self._is_first = False
            reading.cancel()

    async def _read(self, query_timeout: float) -> dict[str, Any]:
        """Starts again without any optional query that crashes, or that takes longer than `query_timeout`."""
        if self._helper is None and not await in_thread(_has_library):
            has_driver = os.path.exists("/dev/nvidiactl")
            if not has_driver:
                return {}
            return {"error": "its library libnvidia-ml.so.1 does not load"}
        while True:
            is_new = self._helper is None
            self._helper = self._helper or self._start_helper()
            last, mishap = await _last_message(self._helper, query_timeout)
            if not mishap:
                return last
            if self._helper is None:  # `close` has ended it
                return {"own_error": "the agent is closing"}
            self.close()
            if not is_new:  # only a new helper tells which call it is in
                continue
            if not last:
                return {"own_error": "its helper process ended before it had called NVML"}
            if not last["is_optional"] or len(self._skipped) >= _MOST_SKIPPED:
                return {"error": f"NVML {mishap} in {last['calling']}"}
            self._skipped.append(last["calling"])
            self._warn(f"NVML {mishap} in {last['calling']}, so launch skips that query")

    def _start_helper(self) -> Helper:
        server = "from launcher.agent.devices.nvml_server import serve; serve()"
        code = f"import sys; sys.path[:] = {sys.path!r}; {server}"
        return self._children.start_helper([sys.executable, "-c", code, *self._skipped], dict(os.environ))


async def _last_message(helper: Helper, query_timeout: float) -> tuple[dict[str, Any], str]:
    """Asks once. Returns the answer and "", or else the call that was last announced and "hung" or "crashed"."""
    message: dict[str, Any] = {}
    request = b"\n"
    while not message or "calling" in message:
        try:
            timeout = query_timeout if message.get("is_optional") else None
            lines = await within(timeout, helper.read_line(after=request))
        except asyncio.TimeoutError:
            debuglog.passed_over()
            return message, "hung"
        if not lines:
            return message, "crashed"
        message = json.loads(lines.splitlines()[-1])
        request = b""
    return message, ""


def _has_library() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        debuglog.passed_over()
        return False
    return True
