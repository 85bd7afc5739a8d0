"""Telling a desktop's own programs, which stay on its GPU for ever, from jobs."""

from __future__ import annotations

import os
from collections.abc import Mapping

from launcher.protocol import Gpu, Holder

# A remote desktop or a browser holds up to about half of this.
_MOST_MEMORY = 1 << 30


def set_aside(gpu: Gpu, graphics: Mapping[int, int | None]) -> None:
    """Takes the desktop's programs out of the GPU's holders, and notes their memory.

    `graphics` has the memory of each process that draws on the GPU, by pid. A job may draw too, as a simulator does.
    """
    jobs = {each["pid"] for each in gpu["holders"] if each["pid"] not in graphics or _looks_like_a_job(each)}
    gpu["holders"] = [each for each in gpu["holders"] if each["pid"] in jobs]
    held = [memory or 0 for pid, memory in graphics.items() if pid not in jobs]
    gpu["desktop_memory"] = sum(memory for memory in held if memory <= _MOST_MEMORY)


def _looks_like_a_job(holder: Holder) -> bool:
    program = os.path.basename((holder["command"] or "").partition(" ")[0])
    return bool(holder["run"]) or program.startswith("python") or (holder["memory"] or 0) > _MOST_MEMORY
