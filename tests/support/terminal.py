"""A real pseudo-terminal, and a model of what it shows."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import termios

import pyte

from support import until


class Terminal:
    def __init__(self, columns=80, rows=50):
        self.master, self._slave = pty.openpty()
        fcntl.ioctl(self._slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        os.set_blocking(self.master, False)
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""

    def spawn(self, box, argv, env=None):
        streams = {"stdin": self._slave, "stdout": self._slave, "stderr": self._slave}
        env = {"TERM": "xterm"} | (env or {})
        launch = box.spawn(argv, env, **streams, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0))
        os.close(self._slave)
        box.terminals.append(self)
        return launch

    def text(self):
        with contextlib.suppress(OSError):
            while data := os.read(self.master, 1 << 16):
                self.raw += data
                self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def wait_for(self, text, count=1):
        until(lambda: self.text().count(text) >= count, what=lambda: f"{text!r} on\n{self.text()}")

    def wait_for_end(self, launch, expect):
        """Returns the screen. It is read meanwhile, since a full terminal would hold the launcher up."""
        until(lambda: (self.text(), launch.code)[1] is not None, 180, self.text)
        assert launch.code == expect, self.text()
        return self.text()

    def type(self, text):
        os.write(self.master, text.encode())

    def close(self):
        self.text()
        os.close(self.master)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def at_prompt(terminal, count, command):
    """Types at pdb's count-th prompt, and returns its rank."""

    def ranks():
        answered = re.findall(r"\(Pdb rank (\d)\) \S", text := terminal.text())
        return len(answered) == count - 1 and re.search(r"\(Pdb rank (\d)\)$", text)

    rank = int(until(ranks, what=terminal.text)[1])
    terminal.type(f"{command}\n")
    return rank
