"""What `launch check` wants to know about a host."""

from __future__ import annotations

import asyncio
import glob
import hashlib
import json
import os
import resource
import signal
import sys
from typing import Any

from launcher.agent.processes.children import Children
from launcher.agent.workers import activity
from launcher.common import debuglog
from launcher.common.threads import in_thread
from launcher.common.waiting import within
from launcher.protocol import Surveyed

_VERSIONS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "probe", "versions.py")
_IMPORT_TIMEOUT = 240.0


async def survey(children: Children, target: list[str], env: dict[str, str]) -> Surveyed:
    soft_memlock, hard_memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    script = None
    if target[:1] == ["script"]:
        script = await in_thread(lambda: _digest(target[1]))
    facts = {
        "script": script,
        "shm": activity.memory_evidence({}).get("shm"),
        "infiniband": [os.path.basename(path) for path in glob.glob("/sys/class/infiniband/*")],
        "verbs": any(os.access(path, os.R_OK | os.W_OK) for path in glob.glob("/dev/infiniband/uverbs*")),
        "memlock": None if hard_memlock == resource.RLIM_INFINITY else soft_memlock,
    }
    return Surveyed({**facts, **await _versions(children, env)})


def _digest(path: str) -> str | None:
    with debuglog.suppress(OSError), open(path, "rb") as file:
        return hashlib.sha256(file.read(64 << 20)).hexdigest()[:12]
    return None


async def _versions(children: Children, env: dict[str, str]) -> dict[str, Any]:
    helper = children.start_helper([sys.executable, _VERSIONS], env, with_stdout=True)

    async def last_line() -> bytes:
        last = b""
        while lines := await helper.read_line():  # libraries print things as they load
            last = next((line for line in lines.splitlines() if line.startswith(b'{"torch"')), last)
        return last

    try:
        found: dict[str, Any] = json.loads(await within(_IMPORT_TIMEOUT, last_line()))
        return found
    except (asyncio.TimeoutError, ValueError):
        debuglog.passed_over()
        return {"errors": {"torch": "importing it crashed or hung"}}
    finally:
        helper.end(signal.SIGKILL)
