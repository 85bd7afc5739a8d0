"""Noticing that torch has left the worker's GPU unused, and what may be the reason.

Nothing here starts CUDA or waits for it. It reads what the script's own calls have left behind.
"""

from __future__ import annotations

import os
import sys

from ..debuglog import passed_over
from .device import uses_gpu
from .driver import cuda_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from launcher.common.reports import CpuOnly

_COMPLAINT = "CUDA initialization: "
_MODULES_THAT_COMPLAIN = ("torch.cuda", "torch.accelerator")
_LONGEST_COMPLAINT = 300


class CpuOnlyWatch:
    """Follows a GPU worker until it shows any use of a device, and costs nothing from then on."""

    def __init__(self) -> None:
        self._is_over = os.environ.get("CUDA_VISIBLE_DEVICES") == ""  # it was given no GPU
        self._stepped_with_cuda = False
        self._complaint = ""
        self._driver: int | None = None

    def after_step(self, optimizer: Any) -> None:
        """In the training thread. Parameters on any other device, of whatever make, settle the matter."""
        if self._is_over:
            return
        try:
            # Or the script's tensor subclasses and function modes would see the question.
            with sys.modules["torch"]._C.DisableTorchFunction():
                self._is_over = not all(
                    group["params"][0].is_cpu for group in optimizer.param_groups if group["params"]
                )
            if self._is_over:
                return
            if uses_gpu():
                self._is_over = _has_had_tensors()
                self._stepped_with_cuda = True
            elif self._driver is None:
                self._driver = cuda_version()  # for scripts that silence torch's warning
        except Exception:
            passed_over()
            self._is_over = True

    def report(self) -> CpuOnly | None:
        """None if the worker uses a device, or may do so."""
        version = sys.modules.get("torch.version")
        has_started_cuda = uses_gpu()
        if (has_started_cuda and not self._stepped_with_cuda) or self._is_over or version is None:
            return None
        self._complaint = self._complaint or _torchs_complaint()
        return {
            "torch": str(getattr(version, "__version__", "")),
            "is_cpu_build": not any(getattr(version, kind, None) for kind in ("cuda", "hip", "xpu")),
            "built_for": str(getattr(version, "cuda", None) or ""),
            "driver": self._driver or 0,
            "complaint": self._complaint,
            "has_started_cuda": has_started_cuda,
        }


def _has_had_tensors() -> bool:
    """On any GPU, as when only the optimizer is offloaded. These are torch's own counts, and not the driver's."""
    cuda = sys.modules["torch.cuda"]
    counts = map(cuda.memory_stats_as_nested_dict, range(cuda.device_count()))
    return any(each["reserved_bytes"]["all"]["peak"] for each in counts)


def _torchs_complaint() -> str:
    """Why CUDA did not start. torch warns of that once, and Python notes each warning in the module that gave it."""
    for name in _MODULES_THAT_COMPLAIN:
        for key in list(getattr(sys.modules.get(name), "__dict__", {}).get("__warningregistry__", ())):
            if isinstance(key, tuple) and str(key[0]).startswith(_COMPLAINT):
                said = str(key[0]).removeprefix(_COMPLAINT).partition(" (Triggered internally")[0]
                return said[:_LONGEST_COMPLAINT]
    return ""
