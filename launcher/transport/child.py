"""Starting a process whose three streams are pipes to us."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Child(NamedTuple):
    process: "subprocess.Popen[bytes]"
    stdin: int
    stdout: int
    stderr: int


def start_child(argv: Sequence[str], env: Mapping[str, str] | None) -> Child:
    (their_stdin, stdin), (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe(), os.pipe()
    try:
        # A session of its own keeps Ctrl-C and Ctrl-Z away from it, and it away from the terminal.
        process = subprocess.Popen(
            argv, env=env, stdin=their_stdin, stdout=their_stdout, stderr=their_stderr, start_new_session=True
        )
    except OSError:
        for fd in (stdin, stdout, stderr):
            os.close(fd)
        raise
    finally:
        for fd in (their_stdin, their_stdout, their_stderr):
            os.close(fd)
    return Child(process, stdin, stdout, stderr)
