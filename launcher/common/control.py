"""The caller's end of a launcher's control socket: one line of JSON each way."""

from __future__ import annotations

import json
import socket
from typing import Any

from launcher.common import debuglog, runtime

_LONGEST_ANSWER = 256 << 20


def launcher_file(run_id: str, kind: str) -> str:
    """The launcher's `lock` or `socket`, on its own disk: the run's folder may be on NFS."""
    return runtime.runtime_path(f"{run_id}.launcher.{kind}")


def ask_launcher(run_id: str, request: dict[str, Any], patience: float) -> dict[str, Any] | None:
    """The answer of the run's launcher on this machine; None if it gives none."""
    with debuglog.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(patience)
        connection.connect(launcher_file(run_id, "socket"))
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile("rb") as reader:
            return dict(json.loads(reader.readline(_LONGEST_ANSWER)))
    return None
