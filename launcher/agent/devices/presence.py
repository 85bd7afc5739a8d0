"""Which makers' accelerators the kernel shows, for a host on which NVML finds none."""

from __future__ import annotations

import glob
import os
import re
import sys

from launcher.agent import system
from launcher.agent.host_info import find_module

AMD_GPU = "an AMD GPU"
_APPLE_GPU = "an Apple GPU"
_INTEL_GPU = "an Intel GPU"
_GAUDI = "a Gaudi accelerator"
_NEURON = "an AWS Neuron device"
_ASCEND = "an Ascend NPU"

_NVIDIA, _INTEL, _HABANA = "0x10de", "0x8086", "0x1da3"
_DISPLAY_OR_3D_CONTROLLER = "0x03"
# A Ryzen's own graphics have 4 to 44 SIMD units. The cards and the large APUs that are used to train have 56 or more.
_FEWEST_SIMDS = 48
_OWN_DEVICE_FILES = {"/dev/hl[0-9]*": _GAUDI, "/dev/neuron[0-9]*": _NEURON, "/dev/davinci[0-9]*": _ASCEND}
_TORCH_PLUGINS = {
    _INTEL_GPU: "intel_extension_for_pytorch",
    _GAUDI: "habana_frameworks",
    _NEURON: "torch_neuronx",
    _ASCEND: "torch_npu",
}


def has_nvidia_card() -> bool:
    """Whether there is a card, even one for which no driver is loaded."""
    return os.path.exists("/dev/nvidiactl") or any(
        system.read(f"{device}/vendor") == _NVIDIA
        and system.read(f"{device}/class").startswith(_DISPLAY_OR_3D_CONTROLLER)
        for device in glob.glob("/sys/bus/pci/devices/*")
    )


def other_accelerator() -> str:
    """Another maker's device that can train, as in "an Intel GPU". Empty if there is none, or only a CPU's graphics."""
    if sys.platform == "darwin" and os.uname().machine == "arm64":
        return _APPLE_GPU
    if _has_amd_card():
        return AMD_GPU
    for device in _devices_behind("/dev/dri/renderD*", "drm"):
        is_integrated = os.path.basename(os.path.realpath(device)).startswith("0000:00:")
        if system.read(f"{device}/vendor") == _INTEL and not is_integrated:
            return _INTEL_GPU
    for device in _devices_behind("/dev/accel/accel[0-9]*", "accel"):
        if system.read(f"{device}/vendor") == _HABANA:  # a laptop's NPU is listed here too
            return _GAUDI
    return next((name for pattern, name in _OWN_DEVICE_FILES.items() if glob.glob(pattern)), "")


def lacks_backend(accelerator: str, env: dict[str, str]) -> bool:
    """Whether the torch that a worker would import is known to be unable to form a group on such devices."""
    if accelerator not in _TORCH_PLUGINS:
        return accelerator == _APPLE_GPU
    torch = find_module("torch", [], env)
    if torch is None or torch.origin is None:  # a wrapper script may bring its own
        return False
    xpu_library = os.path.join(os.path.dirname(torch.origin), "lib", "libtorch_xpu.so")
    if accelerator == _INTEL_GPU and os.path.exists(xpu_library):
        return False
    return find_module(_TORCH_PLUGINS[accelerator], [], env) is None


def _has_amd_card() -> bool:
    if not os.path.exists("/dev/kfd"):
        return False
    # The kernel refuses to show the properties of a card that is outside this container or allocation.
    nodes = map(system.read, glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties"))
    counts = re.findall(r"(?m)^simd_count (\d+)", "\n".join(nodes))
    return any(int(count) >= _FEWEST_SIMDS for count in counts)


def _devices_behind(pattern: str, kind: str) -> list[str]:
    """The folders in /sys of these device files. A container has all the folders, but only its own files."""
    return [f"/sys/class/{kind}/{os.path.basename(path)}/device" for path in glob.glob(pattern)]
