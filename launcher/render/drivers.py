"""Why CUDA does not start on a host, and what to do. The script may have failed for it, or gone on with the CPU."""

import re

TOO_OLD = (
    r"NVIDIA driver on your system is too old|driver version is insufficient for CUDA runtime"
    r"|cudaErrorInsufficientDriver"
)
NOT_READY = r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady"
MISMATCH = r"unsupported display driver / cuda driver combination|forward compatibility was attempted"


def explain_failed_start(said: str, hosts: str, torch: str) -> list[str]:
    """The cause and the remedy for these words of torch's or CUDA's; nothing if they are not known."""
    if found := re.search(r"driver on your system is too old \(found version (\d+)\)", said):
        return old_driver(int(found[1]), hosts, torch)
    if re.search(TOO_OLD, said):
        return [
            f"The NVIDIA driver on {hosts} is older than this build of CUDA needs, or the workers cannot load it.",
            "Compare the CUDA version that `nvidia-smi` shows there with that of the library which failed.",
        ]
    if re.search(NOT_READY, said):
        return [
            f"CUDA cannot start on {hosts} (error 802). That usually means that NVSwitch's fabric is not up.",
            "See `systemctl status nvidia-fabricmanager` there. It must run, in exactly the driver's version.",
        ]
    if re.search(MISMATCH, said):
        return [
            f"On {hosts}, the workers load a libcuda.so that does not belong to the running NVIDIA driver.",
            "Reboot if the driver was just upgraded. Otherwise take CUDA's `compat` folder off the library path.",
        ]
    return []


def old_driver(version: int, hosts: str, torch: str) -> list[str]:
    """`version` is the newest CUDA that the driver supports, as CUDA numbers it: 12040 for 12.4."""
    major = version // 1000
    minor = version % 1000 // 10
    build = f"torch {torch}" if torch else "this build of torch"
    return [
        f"The NVIDIA driver on {hosts} is too old for {build}: it supports CUDA up to {major}.{minor}.",
        f"Install a torch that is built for CUDA {major}, or have the driver updated.",
    ]
