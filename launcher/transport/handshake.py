"""From a shell on a host to a running agent, through whatever the login prints."""

import asyncio
import os
from collections.abc import Callable

from launcher import wording
from launcher.transport import bundle
from launcher.transport.stream import HostError, Stream

_NOISE_KEPT = 8192
_FAULTS = {
    "no-folder": ("there is no folder {}", "Create it there, or choose another with --workdir or workdir=."),
    "no-python": (
        "there is no interpreter {}",
        "Name one with --python or python=, or make or activate one with --setup.",
    ),
    "setup-failed": ("the setup command ended with status {}", "Mend --setup or setup=."),
    "no-psutil": (
        "psutil is missing, and the launcher's build does not fit",
        "Run there: {} -m pip install psutil",
    ),
    "no-cache": ("the agent cannot be stored anywhere: {}", "Free some space in ~/.cache or /tmp."),
}


async def await_agent(stream: Stream, marker: str, explain: Callable[[str], HostError]) -> None:
    """Follows the startup script that was sent with this marker.

    `explain` words a failure from before the shell was reached, which only the transport understands.
    """
    handshake = _Handshake(stream, marker.encode())
    stream.listen(handshake.feed)
    if await handshake.ready:
        return
    await asyncio.wait([asyncio.ensure_future(stream.ended())], timeout=2)
    said = stream.stderr.decode(errors="replace")
    if not handshake.reached_shell:
        raise explain(said or handshake.noise.decode(errors="replace"))
    faults = [
        (problem.format(detail), remedy.format(detail)) for (problem, remedy), detail in handshake.faults
    ]
    if not faults:
        faults = [
            (
                "the agent did not start",
                "Check --python and --setup, and that the login stays quiet on stdin.",
            )
        ]
    lines = [problem for problem, _ in faults]
    if not handshake.faults or handshake.faults[0][0] is _FAULTS["setup-failed"]:
        lines += [wording.clip(line, 200) for line in said.strip().splitlines()[-8:]]
    raise HostError("\n".join(lines), " ".join(remedy for _, remedy in faults), reached=True)


class _Handshake:
    def __init__(self, stream: Stream, marker: bytes) -> None:
        self.ready: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self.reached_shell = False
        self.faults: list[tuple[tuple[str, str], str]] = []
        self.noise = b""
        self._stream = stream
        self._marker = marker + b" "
        self._partial = b""

    def feed(self, data: bytes) -> None:
        if self.ready.done():
            return
        if not data:
            return self.ready.set_result(False)
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[-_NOISE_KEPT:]
        for line in lines:
            if not line.startswith(self._marker):
                self.noise = (self.noise + line + b"\n")[-_NOISE_KEPT:]
                continue
            word, _, detail = os.fsdecode(line.removeprefix(self._marker)).partition(" ")
            self.reached_shell = True
            if word == "need":
                self._stream.pipe.write(bundle.packed())
            elif word == "ready":
                self._stream.pause()  # the agent says nothing until it is spoken to
                return self.ready.set_result(True)
            elif word in _FAULTS:
                self.faults.append((_FAULTS[word], detail))
