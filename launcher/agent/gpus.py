"""The host's GPUs and who holds them, read under a deadline."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import json
import os
import signal
import sys
from typing import Any

import psutil

from launcher.agent import processes, registry, system
from launcher.agent.children import Children, Helper
from launcher.common.protocol import Holder, Inventory
from launcher.common.threads import in_thread

_DRIVER_REMEDY = (
    "Check `nvidia-smi` there; a reboot cures most driver faults. Or use --cpu or --no-gpu-check."
)


class GpuReader:
    def __init__(self, children: Children, run_id: str, env: dict[str, str]) -> None:
        self._children = children
        self._run_id = run_id
        self._env = env
        self._helper: Helper | None = None
        self._turn = asyncio.Lock()
        self._deadline = 30.0
        with contextlib.suppress(KeyError, ValueError):
            self._deadline = float(env["LAUNCH_NVML_TIMEOUT"])

    async def inventory(self) -> Inventory:
        empty = Inventory(
            gpus=[],
            machine=system.machine_id(),
            mask=self._env.get("CUDA_VISIBLE_DEVICES"),
            in_slurm="SLURM_JOB_ID" in self._env,
        )
        async with self._turn:
            try:
                answer = await asyncio.wait_for(self._read(), self._deadline)
            except asyncio.TimeoutError:
                self.close()
                answer = {"error": f"NVML gave no answer in {self._deadline:g} s"}
        if "error" in answer:
            return empty._replace(error=f"the NVIDIA driver fails: {answer['error']}", remedy=_DRIVER_REMEDY)
        if not answer["gpus"] and os.path.exists("/dev/kfd"):
            remedy = "List ids or slots= and pass --no-gpu-check, or use --cpu."
            return empty._replace(error="it has an AMD GPU (/dev/kfd), which NVML cannot see", remedy=remedy)
        if answer["gpus"] and empty.in_slurm and empty.mask is None and await self._slurm_hands_out_gpus():
            empty = empty._replace(mask="")  # this job was given none, and those in sight are others'
        for gpu in answer["gpus"]:
            for holder in gpu["holders"]:
                _identify(holder)
        return empty._replace(gpus=answer["gpus"], claims=registry.claims(excluding=self._run_id))

    async def _slurm_hands_out_gpus(self) -> bool:
        """Some sites give whole nodes and keep no count of GPUs. In doubt, they are not ours."""
        node = self._env.get("SLURMD_NODENAME") or os.uname().nodename
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            helper = self._children.start_helper(["scontrol", "--oneliner", "show", "node", node], self._env)
            try:
                line = await asyncio.wait_for(helper.read_line(), self._deadline)
            finally:
                helper.end(signal.SIGKILL)
            return b" Gres=" not in line or b"gpu" in line.partition(b" Gres=")[2].partition(b" ")[0]
        return True

    def close(self) -> None:
        if self._helper:
            self._helper.end(signal.SIGKILL)
            self._helper = None

    async def _read(self) -> dict[str, Any]:
        if self._helper is None:
            if not await in_thread(_has_library):
                has_driver = os.path.exists("/dev/nvidiactl")
                return (
                    {"error": "its library libnvidia-ml.so.1 does not load"} if has_driver else {"gpus": []}
                )
            code = f"import sys; sys.path[:] = {sys.path!r}; from launcher.agent.nvml import serve; serve()"
            self._helper = self._children.start_helper([sys.executable, "-c", code], dict(os.environ))
        line = await self._helper.read_line(after=b"\n")
        if not line:
            self.close()
            return {"error": "NVML crashed"}
        answer: dict[str, Any] = json.loads(line)
        return answer


def _has_library() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def _identify(holder: Holder) -> None:
    if process := processes.find(holder["pid"]):
        info = processes.describe(process)
        holder["run"], holder["rank"], holder["command"] = info["run"], info["rank"], info["command"]
        with contextlib.suppress(psutil.Error):
            holder["user"] = process.username()
