"""pdb, with the launcher's terminal for its input and output."""

from __future__ import annotations

import json
import os
import pdb
import signal
import socket
from types import FrameType
from typing import Any

from .debuglog import passed_over, suppress

_MOST_OUTPUT = 1 << 20


class Terminal:
    """What pdb takes for its stdin and stdout. Each message is a line of JSON."""

    def __init__(self, path: str, rank: int, location: str) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(path)
            self._answers = open(connection.detach(), "rb")  # noqa: SIM115 - open as long as its pdb lives
        self._about = rank, location
        self._output = ""

    def write(self, text: str) -> int:
        self._output = (self._output + text)[-_MOST_OUTPUT:]
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        self.tell("prompt")
        line = self.await_answer()
        return "continue\n" if line is None else line + "\n"

    def tell(self, event: str) -> None:
        data, self._output = json.dumps([*self._about, event, self._output]).encode() + b"\n", ""
        with suppress(OSError):
            while data:
                data = data[os.write(self._answers.fileno(), data) :]

    def await_answer(self) -> str | None:
        """None when there is nobody to ask, or the job is being stopped."""
        try:
            answer: str | None = json.loads(self._answers.readline())
        except (OSError, ValueError):
            passed_over()
            return None
        return answer

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._answers.close()


class Debugger(pdb.Pdb):
    """A pdb that talks to the launcher's terminal in place of the worker's stdin and stdout."""

    def __init__(self, terminal: Terminal, rank: int) -> None:
        streams: Any = terminal
        super().__init__(stdin=streams, stdout=streams, nosigint=True)
        self.attach(terminal, rank)

    def attach(self, terminal: Terminal, rank: int) -> None:
        streams: Any = terminal
        self.stdin = self.stdout = streams
        self.use_rawinput, self.nosigint = False, True
        self.prompt = f"(Pdb rank {rank}) "
        self._terminal = terminal
        self._event = ""

    def preloop(self) -> None:
        self._event = "stepping"
        super().preloop()

    def postloop(self) -> None:
        super().postloop()
        self._terminal.tell(self._event)

    def set_continue(self) -> None:
        self._event = "running"
        super().set_continue()

    def set_quit(self) -> None:
        """The launcher stops every rank, so this one waits its turn, and then leaves without a traceback."""
        self._terminal.tell("quit")
        self._terminal.await_answer()
        super().set_quit()
        raise SystemExit(128 + signal.SIGINT)


def enter(path: str, rank: int, frame: FrameType, header: str | None) -> None:
    try:
        terminal = Terminal(path, rank, f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
    except OSError:
        passed_over()
        return
    terminal.write(f"{header}\n" if header else "")
    Debugger(terminal, rank).set_trace(frame)


def adopt(debugger: Any, path: str, rank: int, location: str) -> None:
    """Moves a pdb that the script or a library has made to the launcher's terminal. It keeps its own methods."""
    terminal = Terminal(path, rank, location)
    kind = type(debugger)
    debugger.__class__ = Debugger if kind is pdb.Pdb else type(kind.__name__, (Debugger, kind), {})
    debugger.attach(terminal, rank)
