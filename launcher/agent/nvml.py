"""Reads the GPUs through NVML. Runs in a process of its own, since a sick driver can hang any call."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

import pynvml

from launcher.common.protocol import Gpu, Holder


def serve() -> None:
    """Answers each line on stdin with one line of JSON."""
    for _ in sys.stdin:
        try:
            pynvml.nvmlInit()
            answer: dict[str, Any] = {"gpus": _gpus()}
        except pynvml.NVMLError as error:
            answer = {"error": f"{error} (NVML error {error.value})"}
        print(json.dumps(answer), flush=True)


def _gpus() -> list[Gpu]:
    gpus = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except pynvml.NVMLError_NoPermission:
            continue  # outside this container or allocation
        gpu = _describe(handle, index, None)
        gpus.append(gpu)
        if _optional(pynvml.nvmlDeviceGetMigMode, handle, otherwise=[0])[0]:
            for slot in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle, otherwise=0)):
                if instance := _optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot):
                    gpus.append(_describe(instance, index, gpu["uuid"]))
    return gpus


def _describe(handle: Any, index: int, parent: str | None) -> Gpu:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return Gpu(
        index=index,
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_optional(pynvml.nvmlDeviceGetName, handle, otherwise="GPU"),
        total=memory.total if memory else 0,
        used=memory.used if memory else 0,
        busy=rates.gpu if rates else None,
        holders=[
            Holder(pid=each.pid, memory=each.usedGpuMemory, user=None, command=None, run=None, rank=None)
            for each in _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle, otherwise=[])
        ],
        parent=parent,
    )


def _optional(query: Callable[..., Any], *arguments: Any, otherwise: Any = None) -> Any:
    """Cards, drivers and permissions differ in what they answer."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return otherwise
