"""The host's GPUs and who holds them, read under a deadline."""

from __future__ import annotations

import asyncio
import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import psutil

from launcher.agent import system
from launcher.agent.devices import mps
from launcher.agent.processes import procs, registry
from launcher.agent.processes.children import Children, Helper
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.protocol import Gpu, Holder, Inventory, LostGpu, WorkerSpec

_DRIVER_REMEDY = (
    "Check `nvidia-smi` there; a reboot cures most driver faults. Or use --cpu or --no-gpu-check."
)


class GpuReader:
    """Takes inventories, and calls `warn` once for each card that stops answering between two of them."""

    def __init__(
        self, children: Children, run_id: str, env: dict[str, str], warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._seen: dict[str, int] = {}  # the first index of every card that has ever answered
        self._gone: set[str] = set()
        self._children = children
        self._run_id = run_id
        self._env = env
        self._helper: Helper | None = None
        self._slurm_has_the_say: bool | None = None
        self._turn = asyncio.Lock()
        self._deadline = 30.0
        with debuglog.suppress(KeyError, ValueError):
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
        gpus, lost = answer["gpus"], answer.get("lost", [])
        self._note_losses(gpus, lost)
        if not (gpus or lost) and os.path.exists("/dev/kfd"):
            remedy = "List ids or slots= and pass --no-gpu-check, or use --cpu."
            return empty._replace(error="it has an AMD GPU (/dev/kfd), which NVML cannot see", remedy=remedy)
        if (gpus or lost) and empty.in_slurm and empty.mask is None:
            if self._slurm_has_the_say is None:
                self._slurm_has_the_say = await self._slurm_hands_out_gpus()
            if self._slurm_has_the_say:  # unless the launcher knows better, those in sight are others'
                empty = empty._replace(mask="", is_unnamed=True)
        under_mps = mps.is_configured(self._env)
        for gpu in gpus:
            users = [holder for holder in gpu["holders"] if not _is_mps_server(holder)]
            under_mps |= len(users) < len(gpu["holders"])
            gpu["holders"] = users
            for holder in users:
                _identify(holder)
        claims = registry.claims(excluding=self._run_id)
        return empty._replace(gpus=gpus, claims=claims, lost=lost, mps=under_mps)

    def with_safe_masks(self, workers: list[WorkerSpec]) -> list[WorkerSpec]:
        """Returns the workers with their GPUs named by UUID if a card was lost after the plan was made.

        CUDA numbers only the cards that answer, so the plan's indices would lead to other GPUs.
        """
        uuids = {each["env"]["LAUNCH_GPU"]: each["gpu"] for each in workers if each["gpu"]}
        if not (self._gone and uuids):
            return workers

        def by_uuid(env: dict[str, str]) -> dict[str, str]:
            mask = ",".join(uuids.get(entry, entry) for entry in env["CUDA_VISIBLE_DEVICES"].split(","))
            return {**env, "CUDA_VISIBLE_DEVICES": mask}

        return [{**each, "env": by_uuid(each["env"])} for each in workers]

    def _note_losses(self, gpus: list[Gpu], lost: list[LostGpu]) -> None:
        """Warns about each card that answered earlier, and now fails or is no longer listed."""
        present = {gpu["uuid"]: gpu["index"] for gpu in gpus if not gpu["parent"]}
        errors = {card["index"]: card["error"] for card in lost}
        for uuid, index in self._seen.items():
            if uuid not in present and uuid not in self._gone:
                self._gone.add(uuid)
                why = errors.get(index, "NVML no longer lists it")
                self._warn(f"GPU {index} ({uuid}) has stopped answering: {why}")
        self._seen = {**present, **self._seen}

    async def _slurm_hands_out_gpus(self) -> bool:
        """Some sites give whole nodes and keep no count of GPUs. In doubt, they are not ours."""
        node = self._env.get("SLURMD_NODENAME") or os.uname().nodename
        with debuglog.suppress(OSError, asyncio.TimeoutError):
            show = ["scontrol", "--oneliner", "show", "node", node]
            helper = self._children.start_helper(show, self._env, with_stdout=True)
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
            code = f"import sys; sys.path[:] = {sys.path!r}; from launcher.agent.devices.nvml import serve; serve()"
            self._helper = self._children.start_helper([sys.executable, "-c", code], dict(os.environ))
        line = await self._helper.read_line(after=b"\n")
        if not line:
            self.close()
            return {"error": "NVML crashed"}
        answer: dict[str, Any] = json.loads(line)
        return answer


def _is_mps_server(holder: Holder) -> bool:
    process = procs.find(holder["pid"])
    return process is not None and mps.is_server(process)


def _has_library() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        debuglog.passed_over()
        return False
    return True


def _identify(holder: Holder) -> None:
    if process := procs.find(holder["pid"]):
        info = procs.describe(process)
        holder["run"], holder["rank"], holder["command"] = info["run"], info["rank"], info["command"]
        with debuglog.suppress(psutil.Error):
            holder["user"] = process.username()
