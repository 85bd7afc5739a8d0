"""Reads the GPUs through NVML. Runs only in the process of `nvml_server`."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Container
from typing import Any

import pynvml

from launcher.agent.devices import pcie
from launcher.agent.devices.health import troubles_of
from launcher.agent.devices.queries import Queries
from launcher.agent.devices.xids import XidLog
from launcher.common import debuglog
from launcher.protocol import Gpu, Holder, LostGpu

_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
# A lost card may also answer "Unknown Error". That counts only for its memory and its processes, so that a card
# that merely lacks a name or a utilisation figure stays usable.
_GONE_OR_UNKNOWN = (*_GONE, pynvml.NVML_ERROR_UNKNOWN)


class Cards:
    """The host's NVIDIA cards. `skipped` and `announce` are those of `Queries`."""

    def __init__(self, skipped: Container[str], announce: Callable[[str, bool], None]) -> None:
        self._nvml = Queries(skipped, announce)
        self._xids = XidLog(self._nvml)
        self.own_errors = self._nvml.own_errors

    def read(self) -> dict[str, Any]:
        """Returns the devices that answer as `gpus` and the cards that do not as `lost`, or else an `error`.

        `graphics` has, for each card's UUID, the pid and the memory of each process that draws on it.
        """
        try:
            self._nvml.require("nvmlInit")
            count = self._nvml.require("nvmlDeviceGetCount")
        except pynvml.NVMLError as error:
            return {
                "error": _in_words(error),
                "no_driver": error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
            }
        gpus: list[Gpu] = []
        lost: list[LostGpu] = []
        graphics = {}
        links = []
        self._xids.catch_up()
        for index in range(count):
            uuid = None
            try:
                handle = self._nvml.require("nvmlDeviceGetHandleByIndex", index)
                uuid = self._nvml.require("nvmlDeviceGetUUID", handle)
                card, *instances = self._card_and_instances(handle, index, uuid)
            except pynvml.NVMLError_NoPermission:  # outside this container or allocation
                debuglog.passed_over()
            except pynvml.NVMLError as error:
                troubles = self._xids.of(index)
                lost.append(LostGpu(index=index, uuid=uuid, error=_in_words(error), troubles=troubles))
            else:
                gpus += [card, *instances]
                graphics[uuid] = list(self._processes("Graphics", handle).items())
                links.append((card, pcie.read_link(self._nvml, handle)))
        for card, link in links:
            alike = [each for other, each in links if other is not card and other["name"] == card["name"]]
            card["troubles"] += pcie.troubles_of(link, alike)
        return {"gpus": gpus, "lost": lost, "graphics": graphics}

    def _card_and_instances(self, handle: Any, index: int, uuid: str) -> list[Gpu]:
        self._xids.follow(handle, index)
        card = self._describe(handle, index, uuid, None)
        card["troubles"] = self._xids.of(index) + troubles_of(self._nvml, handle)
        devices = [card, *self._mig_instances(handle, index, uuid)]
        cpus = self._near_cpus(handle)
        for device in devices:
            device["cpus"] = cpus
        return devices

    def _mig_instances(self, handle: Any, index: int, parent: str) -> list[Gpu]:
        is_split, _ = self._ask("nvmlDeviceGetMigMode", handle) or (False, False)
        if not is_split:
            return []
        instances = []
        for slot in range(self._ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0):
            instance = self._ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot)
            if instance and (uuid := self._ask("nvmlDeviceGetUUID", instance)):
                instances.append(self._describe(instance, index, uuid, parent))
        return instances

    def _describe(self, handle: Any, index: int, uuid: str, parent: str | None) -> Gpu:
        memory = self._nvml.ask("nvmlDeviceGetMemoryInfo", handle, raising=_GONE_OR_UNKNOWN)
        knows_memory = bool(memory and memory.total)
        rates = self._ask("nvmlDeviceGetUtilizationRates", handle)
        # Some drivers list only the MPS server as a compute process, and others its clients too.
        running = self._processes("MPSCompute", handle, _GONE)
        running |= self._processes("Compute", handle, _GONE_OR_UNKNOWN)
        return Gpu(
            index=index,
            uuid=uuid,
            name=self._ask("nvmlDeviceGetName", handle) or "GPU",
            total=memory.total if knows_memory else None,
            used=memory.used if knows_memory else None,
            busy=rates.gpu if rates else None,
            holders=[
                Holder(
                    pid=pid, memory=held, user=None, command=None, run=None, rank=None, is_of_this_run=False
                )
                for pid, held in running.items()
            ],
            parent=parent,
            troubles=[],
            cpus=None,
            desktop_memory=0,
        )

    def _processes(self, kind: str, handle: Any, raising: Container[int] = ()) -> dict[int, int | None]:
        """The memory of each process of this kind, by pid. Driver 470 has only the older function."""
        function = f"nvmlDeviceGet{kind}RunningProcesses"
        found = self._nvml.ask_first((f"{function}_v3", f"{function}_v2"), handle, raising=raising)
        return {each.pid: each.usedGpuMemory for each in found or ()}

    def _near_cpus(self, handle: Any) -> str | None:
        allowed = sorted(os.sched_getaffinity(0))
        words = self._ask("nvmlDeviceGetCpuAffinity", handle, max(allowed[-1], os.cpu_count() or 0) // 64 + 1)
        if not any(words or ()):
            return None
        near = [cpu for cpu in allowed if words[cpu // 64] >> cpu % 64 & 1]
        runs = [
            [cpu for _, cpu in run] for _, run in itertools.groupby(enumerate(near), lambda n: n[1] - n[0])
        ]
        return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)

    def _ask(self, function: str, *arguments: Any) -> Any:
        """Returns None if there is no answer, and raises if the card is lost."""
        return self._nvml.ask(function, *arguments, raising=_GONE)


def _in_words(error: Any) -> str:
    return f"{error} (NVML error {error.value})"
