"""Starting this machine's agent while the launcher still loads itself, which takes a fifth off a local launch.

The options have not been read by then. So it is started as the defaults would have it, and used only if those hold.
"""

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import NamedTuple

from launcher.common import debuglog
from launcher.errors import LaunchError
from launcher.transport.child import Child, start_child
from launcher.transport.here import current_folder, default_python
from launcher.transport.script import Startup, new_marker, shell_command, startup_script


class HeadStart(NamedTuple):
    startup: Startup
    child: Child
    marker: str


_waiting: list[HeadStart] = []


@contextlib.contextmanager
def agent_ahead() -> Iterator[None]:
    with debuglog.suppress(OSError, LaunchError):  # the usual way meets the same trouble, and reports it
        startup = Startup(default_python(), workdir=current_folder(), extend_path=False)
        script = startup_script(startup, marker := new_marker())
        child = start_child(["/bin/sh", "-c", shell_command(startup, login=False)], None)
        _waiting.append(HeadStart(startup, child, marker))
        os.write(child.stdin, script)
    try:
        yield
    finally:
        dismiss()


def take(startup: Startup) -> HeadStart | None:
    """The agent that is under way, if it was started like this."""
    if _waiting and _waiting[0].startup == startup._replace(patience=_waiting[0].startup.patience):
        return _waiting.pop()
    return None


def dismiss() -> None:
    """Ends one that nobody has taken. It has done nothing yet but import."""
    while _waiting:
        process, *pipes = _waiting.pop().child
        with debuglog.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for fd in pipes:
            os.close(fd)
