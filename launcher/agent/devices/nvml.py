"""Reads the GPUs through NVML. Runs in a process of its own, since a sick driver can hang any call."""

from __future__ import annotations

import itertools
import json
import os
import socket
from collections.abc import Callable
from typing import Any

import pynvml

from launcher.agent.devices.health import XidLog, troubles_of
from launcher.common import debuglog
from launcher.protocol import Gpu, Holder, LostGpu

_CARD_IS_GONE = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)


def serve() -> None:
    """Answers each line from the socket on stdin with one line of JSON."""
    xids, agent = XidLog(), socket.socket(fileno=0)
    for _ in agent.makefile("rb"):
        try:
            pynvml.nvmlInit()
            answer = _read_cards(xids)
        except pynvml.NVMLError as error:
            answer = {"error": _in_words(error)}
        agent.sendall(json.dumps(answer).encode() + b"\n")


def _read_cards(xids: XidLog) -> dict[str, Any]:
    """Returns the devices that answer as `gpus`, and the cards that do not as `lost`."""
    gpus: list[Gpu] = []
    lost: list[LostGpu] = []
    xids.catch_up()
    for index in range(pynvml.nvmlDeviceGetCount()):
        uuid = None
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = pynvml.nvmlDeviceGetUUID(handle)
            xids.follow(handle, index)
            card = _describe(handle, index, uuid, None)
            card["troubles"], card["cpus"] = xids.of(index) + troubles_of(handle), _near_cpus(handle)
            instances = _mig_instances(handle, index, uuid)
            for instance in instances:
                instance["cpus"] = card["cpus"]
            gpus += [card, *instances]
        except pynvml.NVMLError_NoPermission:
            debuglog.passed_over()
            continue  # outside this container or allocation
        except pynvml.NVMLError as error:
            lost.append(LostGpu(index=index, uuid=uuid, error=_in_words(error), troubles=xids.of(index)))
    return {"gpus": gpus, "lost": lost}


def _mig_instances(handle: Any, index: int, parent: str) -> list[Gpu]:
    if not _optional(pynvml.nvmlDeviceGetMigMode, handle, otherwise=[0])[0]:
        return []
    instances = []
    for slot in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle, otherwise=0)):
        instance = _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
        if instance and (uuid := _optional(pynvml.nvmlDeviceGetUUID, instance)):
            instances.append(_describe(instance, index, uuid, parent))
    return instances


def _describe(handle: Any, index: int, uuid: str, parent: str | None) -> Gpu:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, vital=True)
    knows_memory = bool(memory and memory.total)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # Some drivers list only the MPS server as a compute process, and others its clients too.
    running = [
        *_optional(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle, otherwise=[]),
        *_optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle, otherwise=[], vital=True),
    ]
    return Gpu(
        index=index,
        uuid=uuid,
        name=_optional(pynvml.nvmlDeviceGetName, handle, otherwise="GPU"),
        total=memory.total if knows_memory else None,
        used=memory.used if knows_memory else None,
        busy=rates.gpu if rates else None,
        holders=[
            Holder(pid=pid, memory=held, user=None, command=None, run=None, rank=None)
            for pid, held in {each.pid: each.usedGpuMemory for each in running}.items()
        ],
        parent=parent,
        troubles=[],
        cpus=None,
    )


def _near_cpus(handle: Any) -> str | None:
    allowed = sorted(os.sched_getaffinity(0))
    words = _optional(
        pynvml.nvmlDeviceGetCpuAffinity, handle, max(allowed[-1], os.cpu_count() or 0) // 64 + 1
    )
    if not any(words or ()):
        return None
    near = [cpu for cpu in allowed if words[cpu // 64] >> cpu % 64 & 1]
    runs = [[cpu for _, cpu in run] for _, run in itertools.groupby(enumerate(near), lambda n: n[1] - n[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _optional(query: Callable[..., Any], *arguments: Any, otherwise: Any = None, vital: bool = False) -> Any:
    """Returns `otherwise` where the card, driver or permissions give no answer. Raises if the card is lost.

    A lost card may also answer "Unknown Error". That counts only for a `vital` query, so that a card that
    merely lacks a name or a utilisation figure stays usable.
    """
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _CARD_IS_GONE or (vital and error.value == pynvml.NVML_ERROR_UNKNOWN):
            raise
        return otherwise


def _in_words(error: Any) -> str:
    return f"{error} (NVML error {error.value})"
