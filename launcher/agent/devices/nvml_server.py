"""The process in which NVML is called. It is apart from the agent, since a sick driver can hang or crash any call.

Its arguments are the optional queries to leave out. It answers each line from the agent with a line of JSON.
Before its first answer, the process also sends a line for each call that it is about to make.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import traceback
from typing import Any


def serve() -> None:
    """Answers the requests that come over the socket on stdin."""
    agent = socket.socket(fileno=0)
    cards = None
    has_answered = False

    def send(message: dict[str, Any]) -> None:
        agent.sendall(json.dumps(message).encode() + b"\n")

    def announce(function: str, is_optional: bool) -> None:
        if not has_answered:
            send({"calling": function, "is_optional": is_optional})

    for _ in agent.makefile("rb"):
        try:
            # Imported here, so that a binding that does not load is reported like any other error of ours.
            from launcher.agent.devices.nvml import Cards

            cards = cards or Cards(sys.argv[1:], announce)
            answer = cards.read()
            answer["failed_queries"] = {name: _describe(error) for name, error in cards.own_errors.items()}
        except Exception as error:
            answer = {"own_error": _describe(error)}
        send(answer)
        has_answered = True


def _describe(error: Exception) -> str:
    location = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({os.path.basename(location.filename)}:{location.lineno})"
